// Each pass is compiled in several forms, as a kernel needs the registers of its worst case.
//
// The fast forms take only whole and aligned packs, which is nearly all of a model's bytes. The
// general form takes the rest: lazy rows, odd addresses and the ends of some tensors.
#ifndef FUSEDOPT_CUDA_FORM_H_
#define FUSEDOPT_CUDA_FORM_H_

#include <cuda_runtime.h>

#include <algorithm>
#include <type_traits>

#include "cuda/pack.h"
#include "rules/registry.h"
#include "step/passes.h"

namespace fusedopt::cuda {

// A form's Assume changes nothing in a tensor that it takes, but lets the compiler know.
struct General {
  static constexpr bool kIsFast = false;

  static FO_INLINE FoTensor Assume(FoTensor tensor) { return tensor; }
};

// It asks each pack for its formats.
struct AnyFormats {
  static constexpr bool kIsFast = true;

  static bool Takes(const FoTensor&) { return true; }

  static FO_INLINE FoTensor Assume(FoTensor tensor) {
    tensor.flags &= ~FO_LAZY;
    return tensor;
  }
};

// That asking takes some 40 instructions an element, which low-precision state has too few bytes to
// hide. In bytes, a rule's second slot is taken to be one that is never negative.
template <FoSlotFormat kSlots, FoType kWeight, FoMasterFormat kMaster, bool kIsSparse>
struct FixedFormats : AnyFormats {
  static constexpr int kSecondSlot = kSlots == FO_SIGNED_BYTES ? FO_UNSIGNED_BYTES : kSlots;

  static bool Takes(const FoTensor& tensor) {
    const bool has_second = tensor.slots[1] != nullptr;
    return tensor.slot_formats[0] == kSlots &&
           (!has_second || tensor.slot_formats[1] == kSecondSlot) &&
           tensor.weight_type == kWeight && tensor.master_format == kMaster &&
           (kIsSparse ? tensor.source == FO_SPARSE : IsDense(tensor));
  }

  static FO_INLINE FoTensor Assume(FoTensor tensor) {
    tensor.slot_formats[0] = kSlots, tensor.slot_formats[1] = kSecondSlot;
    tensor.weight_type = kWeight, tensor.master_format = kMaster;
    if (kMaster == FO_NO_MASTER) tensor.master = nullptr;
    if (kMaster == FO_REMAINDER && !tensor.master) __builtin_unreachable();
    tensor.source = kIsSparse ? FO_SPARSE : tensor.source == FO_DENSE ? FO_DENSE : FO_ACCUMULATED;
    return AnyFormats::Assume(tensor);
  }
};

template <FoSlotFormat kSlots, FoType kWeight = FO_FLOAT32,
          FoMasterFormat kMaster = FO_WHOLE_MASTER>
using Dense = FixedFormats<kSlots, kWeight, kMaster, false>;
template <FoSlotFormat kSlots>
using Table = FixedFormats<kSlots, FO_FLOAT32, FO_WHOLE_MASTER, true>;

// A tensor goes to the first of these that takes it.
template <class... Forms>
struct FormList {
  static int PositionOf(const FoTensor& tensor) {
    int position = 0;
    (void)((Forms::Takes(tensor) || (++position, false)) || ...);
    return position;
  }
};

// Only the common rules get fixed formats, as each kernel adds to the time of every install.
template <class Rule>
using FastFormsOf = std::conditional_t<
    kIsCommon<Rule>,
    FormList<Dense<FO_SIGNED_BYTES>, Dense<FO_SIGNED_BYTES, FO_BFLOAT16, FO_REMAINDER>,
             Dense<FO_SIGNED_BYTES, FO_BFLOAT16, FO_NO_MASTER>, Table<FO_SIGNED_BYTES>,
             Dense<FO_HALVES>, Dense<FO_HALVES, FO_BFLOAT16, FO_REMAINDER>,
             Dense<FO_HALVES, FO_BFLOAT16, FO_NO_MASTER>, Table<FO_HALVES>, Dense<FO_FLOATS>,
             Table<FO_FLOATS>, AnyFormats>,
    FormList<AnyFormats>>;

// The number of blocks that must fit a multiprocessor. Three leave a thread 80 registers, and four
// 64. ptxas spills from a kernel that needs a few too many, but moves the tensor's constants to
// the uniform registers in one that needs many more. So those just above 80 ask for four.
template <class Pass, class Form>
constexpr int kResidentBlocks = Form::kIsFast ? 3 : 1;
template <class Rule>
constexpr int kResidentBlocks<Apply<Rule, true>, AnyFormats> =
    kElementSlots<Rule> == 1 || kOnlyDecaysWeight<Rule> ? 4 : 3;
template <class Rule>
constexpr int kResidentBlocks<Probe<Rule, true>, AnyFormats> = Probe<Rule>::kRead == 1 ? 4 : 3;
template <class Rule, FoType kWeight, FoMasterFormat kMaster>
constexpr int kResidentBlocks<Apply<Rule, true>, Dense<FO_SIGNED_BYTES, kWeight, kMaster>> =
    Rule::kSlots == 2 && Rule::kProbing == Probing::kNone ? 4 : 3;

inline bool IsAligned(const FoTensor& tensor) {
  const auto aligned = [](const void* array, int element_bytes) {
    return reinterpret_cast<uintptr_t>(array) % (kLanes * element_bytes) == 0;
  };
  for (int i = 0; i < FO_MAX_SLOTS; ++i) {
    if (!aligned(tensor.slots[i], BytesOfSlot(tensor.slot_formats[i]))) return false;
  }
  return aligned(tensor.weight, BytesOf(tensor.weight_type)) &&
         aligned(tensor.master, tensor.master_format == FO_REMAINDER ? 2 : 4) &&
         aligned(tensor.gradient, BytesOf(tensor.gradient_type)) && aligned(tensor.average, 4) &&
         aligned(tensor.accumulator, BytesOf(tensor.accumulator_type));
}

// Whether a fast form can take all chunks, but perhaps for the last.
inline bool SuitsFastForms(Walk walk, const FoTensor& tensor) {
  const bool straddles_rows = tensor.source == FO_SPARSE && tensor.row_size % kLanes != 0;
  return walk == Walk::kElements && std::max(tensor.size, tensor.entries) <= kMaxWholeElements &&
         !straddles_rows && IsAligned(tensor);
}

// A block of bytes gets its scale by shuffles, which are quick only if the whole warp takes part.
inline bool EndsWhole(const FoTensor& tensor) {
  for (const int format : tensor.slot_formats) {
    if (format >= FO_SIGNED_BYTES) return tensor.size % (kLanes * kWarpSize) == 0;
  }
  return tensor.size % kLanes == 0;
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_CUDA_FORM_H_
