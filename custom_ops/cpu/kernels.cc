// Nothing here may leave a symbol that another instruction set's copy also defines: the linker
// would keep one for both. So this file uses no standard containers or algorithms.
#include "cpu/kernels.h"

#include "cpu/pack.h"
#include "cpu/tiles.h"
#include "rules/registry.h"
#include "step/factors.h"

namespace fusedopt::cpu {
namespace {

template <class Pass>
Walk WalkOf(const FoStep& step, const FoTensor& tensor) {
  return Pass::WalkOf(step, tensor);
}

template <class Pass, bool kPlain>
__attribute__((noinline)) Partial RunAs(const FoStep& step, const FoTensor& given,
                                        const Chunk& chunk, const Sums& sums) {
  // A copy stays in registers, where the original would be read again after every store.
  const FoTensor tensor = kPlain ? Plain(given) : given;
  return Pass::template Run<Pack>(step, tensor, chunk.tensor, {chunk.begin, chunk.end, 0, 1}, sums);
}

template <class Pass>
Partial Run(const FoStep& step, const FoTensor& tensor, const Chunk& chunk, const Sums& sums) {
  return IsPlain(tensor) ? RunAs<Pass, true>(step, tensor, chunk, sums)
                         : RunAs<Pass, false>(step, tensor, chunk, sums);
}

template <class Pass>
Partial RunHalves(const FoStep& step, const FoTensor& given, const Chunk& chunk, const Sums& sums) {
  FoTensor tensor = Plain(given);
  FO_UNROLL for (int i = 0; i < FO_MAX_SLOTS; ++i) tensor.slot_formats[i] = FO_HALVES;
  return Pass::template Run<Pack>(step, tensor, chunk.tensor, {chunk.begin, chunk.end, 0, 1}, sums);
}

template <class Pass>
constexpr Kernel kKernel{WalkOf<Pass>, Run<Pass>, nullptr, {}};
template <class Rule>
constexpr Kernel kKernel<Probe<Rule>>{WalkOf<Probe<Rule>>,
                                      Run<Probe<Rule>>,
                                      RunHalves<Probe<Rule, true>>,
                                      {true, Probe<Rule>::kRead, Probe<Rule>::kMoved > 0, false}};
template <class Rule>
constexpr Kernel kKernel<Apply<Rule>>{WalkOf<Apply<Rule>>,
                                      Run<Apply<Rule>>,
                                      RunHalves<Apply<Rule, true>>,
                                      {true, kElementSlots<Rule>, Apply<Rule>::kMovesSlots, true}};

}  // namespace

#if defined(FO_AVX512)
Kernels Avx512Kernels(int rule) {
#elif defined(FO_AVX2)
Kernels Avx2Kernels(int rule) {
#else
Kernels BaselineKernels(int rule) {
#endif
  Kernels kernels{kKernel<Accumulate>, kKernel<Measure>,    {},        {},        {},
                  kKernel<Average>,    kKernel<ClearMarks>, WidenTile, NarrowTile};
  AllRules::Visit(rule, [&](auto tag) FO_LAMBDA {
    using Rule = typename decltype(tag)::Type;
    if constexpr (Rule::kProbing == Probing::kAfterFactors) {
      kernels.factors[0] = kKernel<AdvanceRows>;
      kernels.factors[1] = kKernel<SumBands>;
      kernels.factors[2] = kKernel<AdvanceColumns>;
      kernels.factors[3] = kKernel<MultiplyFactors>;
    }
    if constexpr (Rule::kProbing != Probing::kNone) kernels.probe = kKernel<Probe<Rule>>;
    kernels.apply = kKernel<Apply<Rule>>;
  });
  return kernels;
}

}  // namespace fusedopt::cpu
