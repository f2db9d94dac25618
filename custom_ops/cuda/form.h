// Each pass is compiled several times. A kernel needs the registers of its worst case, so the
// common tensors get kernels from which the rare cases are missing, and more threads to hide
// latency.
#ifndef FUSEDOPT_CUDA_FORM_H_
#define FUSEDOPT_CUDA_FORM_H_

#include <cuda_runtime.h>

#include "cuda/pack.h"
#include "step/passes.h"

namespace fusedopt::cuda {

enum class Form {
  kPlain,    // Aligned, with a dense gradient, all in float32.
  kDense,    // Aligned, with a dense or accumulated gradient, in any type.
  kGeneral,  // Any tensor: sparse, lazy, unaligned, narrow, or with no gradient.
};

// Other passes take narrow tensors in every form.
template <class Pass>
constexpr bool kTouchesSlots = false;
template <class Rule>
constexpr bool kTouchesSlots<Probe<Rule>> = true;
template <class Rule>
constexpr bool kTouchesSlots<Apply<Rule>> = true;

inline bool IsAligned(const FoTensor& tensor) {
  const auto aligned = [](const void* array, int type = FO_FLOAT32) {
    return type == FO_FLOAT32 ? IsAlignedFor<float4>(array) : IsAlignedFor<ushort4>(array);
  };
  for (const void* slot : tensor.slots) {
    if (!aligned(slot)) return false;
  }
  return aligned(tensor.weight, tensor.weight_type) && aligned(tensor.master) &&
         aligned(tensor.gradient, tensor.gradient_type) && aligned(tensor.average) &&
         aligned(tensor.accumulator, tensor.accumulator_type);
}

template <class Pass>
Form FormOf(const FoTensor& tensor) {
  if (kTouchesSlots<Pass> && IsNarrow(tensor)) return Form::kGeneral;
  const bool dense = tensor.source == FO_DENSE || tensor.source == FO_ACCUMULATED;
  if (!dense || (tensor.flags & FO_LAZY) || !IsAligned(tensor)) return Form::kGeneral;
  return IsPlain(tensor) ? Form::kPlain : Form::kDense;
}

// Changes nothing in a tensor of that form, but lets the compiler know.
template <Form kForm>
FO_INLINE FoTensor Assume(FoTensor tensor) {
  if (kForm == Form::kPlain) return Plain(tensor);
  if (kForm == Form::kDense) {
    tensor.source = tensor.source == FO_DENSE ? FO_DENSE : FO_ACCUMULATED;
    tensor.flags &= ~FO_LAZY;
  }
  return tensor;
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_CUDA_FORM_H_
