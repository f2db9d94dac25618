// Fills FoTensor::run_sums, which step/sparse.h describes.
#ifndef FUSEDOPT_CUDA_RUN_SUMS_H_
#define FUSEDOPT_CUDA_RUN_SUMS_H_

#include <vector>

#include "cuda/pack.h"
#include "cuda/plan.h"
#include "cuda/stream.h"
#include "step/sparse.h"

namespace fusedopt::cuda {

// A thread takes one pack of a run's sum. Long runs come from the short ones, in a second launch.
static __global__ void __launch_bounds__(kThreads, 1)
    SumRuns(const __grid_constant__ FoTensor tensor, int length) {
  using P = Pack<false>;
  const bool is_long = length == kLongRun;
  const void* const parts = is_long ? tensor.run_sums : tensor.gradient;
  const int type = is_long ? int{FO_FLOAT32} : int{tensor.gradient_type};
  const int64_t width = tensor.row_size, packs = (width + P::kLanes - 1) / P::kLanes;
  const int64_t first_sum = is_long ? tensor.entries / kRun : 0;

  const int64_t task = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t run = task / packs, column = task % packs * P::kLanes;
  if (!BeginsRun(tensor, run * length, length)) return;
  const int count = width - column < P::kLanes ? static_cast<int>(width - column) : P::kLanes;
  P sum = 0.0f;
  for (int i = 0; i < kRun; ++i) {
    sum = sum + P::Load(parts, type, (run * kRun + i) * width + column, count);
  }
  sum.Store(tensor.run_sums, FO_FLOAT32, (first_sum + run) * width + column, count);
}

// In whole Partials, which keeps each tensor's sums aligned.
inline int64_t RunSumPartials(const FoTensor& tensor) {
  if (tensor.source != FO_SPARSE) return 0;
  return DivideUp(RunCount(tensor) * tensor.row_size * sizeof(float), sizeof(Partial));
}

// Returns the step's tensors, with their sums in `scratch`.
inline std::vector<FoTensor> WithRunSums(const FoStep& step, Partial* scratch, Stream& stream) {
  std::vector<FoTensor> tensors(step.tensors, step.tensors + step.tensor_count);
  for (FoTensor& tensor : tensors) {
    if (RunSumPartials(tensor) == 0) continue;
    tensor.run_sums = reinterpret_cast<float*>(scratch);
    scratch += RunSumPartials(tensor);
    for (const int length : {kRun, kLongRun}) {
      const int64_t tasks =
          tensor.entries / length * DivideUp(tensor.row_size, Pack<false>::kLanes);
      if (tasks > 0) stream.Launch(SumRuns, DivideUp(tasks, kThreads), kThreads, tensor, length);
    }
  }
  return tensors;
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_CUDA_RUN_SUMS_H_
