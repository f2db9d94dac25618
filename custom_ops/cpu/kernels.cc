// Nothing here may leave a symbol that another instruction set's copy also defines: the linker
// would keep one for both. So this file uses no standard containers or algorithms.
#include "cpu/kernels.h"

#include "cpu/pack.h"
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

// Calls body(storage, place in the tile) for each pack, in a loop that knows the array's format.
// The array is the storage's weight, or its first slot.
template <class Body>
FO_INLINE void WalkTile(const FoTensor& given, int array, int64_t begin, int64_t end, uint32_t seed,
                        Body body) {
  const auto walk = [&](const FoTensor& tensor) FO_LAMBDA {
    const auto visit = [&](int64_t offset, int count) FO_LAMBDA {
      body(Storage<Pack, true>(tensor, {offset, count, 0, 0}, seed),
           Place{offset - begin, count, 0, 0});
    };
    int64_t offset = begin;
    for (; offset + Pack::kLanes <= end; offset += Pack::kLanes) visit(offset, Pack::kLanes);
    if (offset < end) visit(offset, end - offset);
  };
  FoTensor tensor = given;
  if (array == kWeightArray) {
    if (given.master_format != FO_REMAINDER) return walk(tensor);
    tensor.master_format = FO_REMAINDER, tensor.weight_type = FO_BFLOAT16;
    return walk(tensor);
  }
  tensor.slots[0] = given.slots[array];
  const auto walk_as = [&](FoSlotFormat format) FO_LAMBDA {
    tensor.slot_formats[0] = format;
    walk(tensor);
  };
  if (given.slot_formats[array] == FO_HALVES) return walk_as(FO_HALVES);
  if (given.slot_formats[array] == FO_SIGNED_BYTES) return walk_as(FO_SIGNED_BYTES);
  walk_as(FO_UNSIGNED_BYTES);
}

void WidenTile(const FoTensor& tensor, int array, int64_t begin, int64_t end, float* tile) {
  WalkTile(tensor, array, begin, end, 0, [&](const auto& storage, Place place) FO_LAMBDA {
    StoreFloats(tile, place, array == kWeightArray ? storage.Weight() : storage.Slot(0));
  });
}

void NarrowTile(const FoTensor& tensor, int array, int64_t begin, int64_t end, const float* tile,
                uint32_t seed) {
  if (array != kWeightArray) seed += array;  // The storage takes it for the first slot.
  // The memory would idle meanwhile. One array's loop fetches the next tile's weight, and another's
  // its gradient.
  const bool of_gradient = array == 1 && tensor.source == FO_DENSE;
  const int size = (of_gradient ? tensor.gradient_type : tensor.weight_type) == FO_FLOAT32 ? 4 : 2;
  const uintptr_t next =
      reinterpret_cast<uintptr_t>(of_gradient ? tensor.gradient : tensor.weight) + end * size;
  WalkTile(tensor, array, begin, end, seed, [&](const auto& storage, Place place) FO_LAMBDA {
    __builtin_prefetch(reinterpret_cast<const void*>(next + place.offset * size), 0, 2);
    const Pack value = LoadFloats<Pack>(tile, place);
    array == kWeightArray ? storage.StoreWeight(value) : storage.StoreSlot(0, value);
  });
}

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
