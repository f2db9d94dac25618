// Compiles each pass of each rule for one instruction set.
//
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

// The loop is compiled for what `assume` makes of the tensor, which changes none of its values.
template <class Pass, FoTensor assume(FoTensor)>
__attribute__((noinline)) Partial RunAs(const FoStep& step, const FoTensor& given,
                                        const Chunk& chunk, const Sums& sums) {
  // A copy stays in registers, where the original would be read again after every store.
  const FoTensor tensor = assume(given);
  return Pass::template Run<Pack>(step, tensor, chunk.tensor, {chunk.begin, chunk.end, 0, 1}, sums);
}

FO_INLINE FoTensor AsItIs(FoTensor tensor) { return tensor; }

// Of a tensor that IsPlain. With kHasHalves, its slots are bfloat16.
template <bool kHasHalves, bool kHasFloatGradient>
FO_INLINE FoTensor AsPlain(FoTensor tensor) {
  tensor.source = FO_DENSE;
  tensor.weight_type = tensor.accumulator_type = FO_FLOAT32;
  tensor.flags &= ~FO_LAZY;
  const int half_type = tensor.gradient_type == FO_FLOAT16 ? FO_FLOAT16 : FO_BFLOAT16;
  tensor.gradient_type = kHasFloatGradient ? int{FO_FLOAT32} : half_type;
  if (kHasHalves) {
    FO_UNROLL for (int i = 0; i < FO_MAX_SLOTS; ++i) tensor.slot_formats[i] = FO_HALVES;
  }
  return tensor;
}

template <class Pass, bool kHasHalves>
Partial RunPlain(const FoStep& step, const FoTensor& tensor, const Chunk& chunk, const Sums& sums) {
  return tensor.gradient_type == FO_FLOAT32
             ? RunAs<Pass, AsPlain<kHasHalves, true>>(step, tensor, chunk, sums)
             : RunAs<Pass, AsPlain<kHasHalves, false>>(step, tensor, chunk, sums);
}

template <class Pass>
Partial Run(const FoStep& step, const FoTensor& tensor, const Chunk& chunk, const Sums& sums) {
  return IsPlain(tensor) ? RunPlain<Pass, false>(step, tensor, chunk, sums)
                         : RunAs<Pass, AsItIs>(step, tensor, chunk, sums);
}

template <class Pass>
constexpr Kernel kKernel{WalkOf<Pass>, Run<Pass>, nullptr, {}};
template <class Rule>
constexpr Kernel kKernel<Probe<Rule>>{WalkOf<Probe<Rule>>,
                                      Run<Probe<Rule>>,
                                      RunPlain<Probe<Rule, true>, true>,
                                      {true, Probe<Rule>::kRead, Probe<Rule>::kMoved > 0, false}};
template <class Rule>
constexpr Kernel kKernel<Apply<Rule>>{
    WalkOf<Apply<Rule>>,
    Run<Apply<Rule>>,
    RunPlain<Apply<Rule, true>, true>,
    {true, kElementSlots<Rule>, Apply<Rule>::kMovesSlots, !kReturnsLastSlot<Rule>}};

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
      kernels.factors[0] = kKernel<AdvanceRows<Rule>>;
      kernels.factors[1] = kKernel<SumBands>;
      kernels.factors[2] = kKernel<AdvanceColumns<Rule>>;
      kernels.factors[3] = kKernel<MultiplyFactors>;
    }
    if constexpr (Rule::kProbing != Probing::kNone) kernels.probe = kKernel<Probe<Rule>>;
    kernels.apply = kKernel<Apply<Rule>>;
  });
  return kernels;
}

}  // namespace fusedopt::cpu
