// The kernels: one runs any pass of step/passes.h, and two add up what a pass returned.
//
// There are no atomics. Each sum is taken in an order that only the sizes decide.
#ifndef FUSEDOPT_CUDA_KERNELS_H_
#define FUSEDOPT_CUDA_KERNELS_H_

#include <cuda_runtime.h>

#include <type_traits>

#include "cuda/form.h"
#include "cuda/plan.h"
#include "rules/ftrl.h"
#include "step/passes.h"

namespace fusedopt::cuda {

constexpr int kWarpSize = 32, kWarps = kThreads / kWarpSize;

// How many members of its Partial a pass fills.
template <class Pass>
constexpr int kSumsOf = 0;
template <>
inline constexpr int kSumsOf<Measure> = 1;
template <class Rule, bool kNarrow>
constexpr int kSumsOf<Probe<Rule, kNarrow>> = 2;

// Arrays in the scratch. Those for each tensor are null unless an earlier launch has filled them.
struct Workspace {
  Partial* partials;        // For each chunk.
  const Partial* measured;  // For each tensor.
  const Partial* probed;    // For each tensor.
};

static_assert(sizeof(FoStep) + sizeof(Workspace) + sizeof(Batch) <= kMaxArgumentBytes);

// All threads of the block call it, once in a kernel. Only thread 0 gets the result.
template <int kSums>
__device__ __forceinline__ Partial BlockSum(Partial sum) {
  __shared__ Partial of_warp[kWarps];
  FO_UNROLL for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    sum.first += __shfl_down_sync(~0u, sum.first, distance);
    if (kSums == 2) sum.second += __shfl_down_sync(~0u, sum.second, distance);
  }
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    FO_UNROLL for (int warp = 1; warp < kWarps; ++warp) {
      sum.first += of_warp[warp].first;
      if (kSums == 2) sum.second += of_warp[warp].second;
    }
  }
  return sum;
}

template <int kSums>
__device__ __forceinline__ Partial SumRange(const Partial* partials, int64_t begin, int64_t end) {
  Partial sum{};
  for (int64_t i = begin + threadIdx.x; i < end; i += kThreads) {
    sum.first += partials[i].first;
    if (kSums == 2) sum.second += partials[i].second;
  }
  return BlockSum<kSums>(sum);
}

template <class AnyJob>
__device__ __forceinline__ int JobOfBlock(const BatchOf<AnyJob>& batch) {
  int low = 0, high = batch.count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (batch.first_block[middle] <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class Pass, Form kForm>
__device__ __forceinline__ Partial RunShare(const FoStep& step, FoTensor tensor, int64_t index,
                                            Share share, const Sums& sums) {
  constexpr bool kIsAligned = kForm == Form::kPlain || kForm == Form::kDense;
  // With no regularizer this pass reads one array, and one load a thread is too few to keep the
  // memory busy. Four overlap, once the branches on the weight and on the type are gone.
  if constexpr (std::is_same_v<Pass, Measure> && kIsAligned) {
    const auto unrolled = [&](const void* gradient, FoType type) FO_LAMBDA {
      tensor.flags = 0, tensor.source = FO_DENSE;
      tensor.gradient = gradient, tensor.gradient_type = type;
      return Pass::template Run<Pack<true, 4>>(step, tensor, index, share, sums);
    };
    if (!(tensor.flags & (FO_PENALIZED | FO_REGULARIZED))) {
      const bool accumulated = tensor.source == FO_ACCUMULATED;
      const void* const gradient = accumulated ? tensor.accumulator : tensor.gradient;
      const int type = accumulated ? tensor.accumulator_type : tensor.gradient_type;
      if (type == FO_FLOAT32) return unrolled(gradient, FO_FLOAT32);
      return type == FO_FLOAT16 ? unrolled(gradient, FO_FLOAT16) : unrolled(gradient, FO_BFLOAT16);
    }
  }
  return Pass::template Run<Pack<kIsAligned>>(step, tensor, index, share, sums);
}

// The number of blocks that must fit a multiprocessor. Given none, ptxas picks one itself, and
// spills to reach it. Three leave a thread 80 registers, too few for a third slot or FTRL's
// powers.
template <class Pass>
constexpr int kPlainBlocks = 3;
template <class Rule>
constexpr int kPlainBlocks<Apply<Rule>> = kElementSlots<Rule> < 3 ? 3 : 2;
template <>
constexpr int kPlainBlocks<Apply<Ftrl>> = 2;

template <class Pass, Form kForm>
__global__ void __launch_bounds__(kThreads, kForm == Form::kPlain ? kPlainBlocks<Pass> : 1)
    RunPass(const __grid_constant__ FoStep step, const Workspace workspace,
            const __grid_constant__ Batch batch) {
  const int position = JobOfBlock(batch);
  const Job& job = batch.jobs[position];
  const FoTensor tensor = Assume<kForm>(job.tensor);

  const int64_t chunk = blockIdx.x - batch.first_block[position];
  const int64_t items = ExtentOf(Pass::WalkOf(step, tensor), tensor).items;
  const int64_t begin = chunk * job.items_per_chunk, end = begin + job.items_per_chunk;
  const Share share{begin, end < items ? end : items, static_cast<int>(threadIdx.x), kThreads};

  const Partial measured = workspace.measured ? workspace.measured[job.index] : Partial{};
  const Partial probed = workspace.probed ? workspace.probed[job.index] : Partial{};
  const Sums sums{*step.square_sum, measured.first, probed.first, probed.second};

  [[maybe_unused]] const Partial mine = RunShare<Pass, kForm>(step, tensor, job.index, share, sums);
  if constexpr (kSumsOf<Pass> > 0) {
    const Partial sum = BlockSum<kSumsOf<Pass>>(mine);
    if (threadIdx.x == 0) workspace.partials[job.first_partial + chunk] = sum;
  }
}

static __global__ void __launch_bounds__(kThreads)
    SumEachTensor(const __grid_constant__ Segments segments, const Partial* partials,
                  Partial* sums) {
  const int64_t* range = &segments.first_partial[blockIdx.x];
  const Partial sum = SumRange<2>(partials, range[0], range[1]);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// One block. The later passes read the result too.
static __global__ void __launch_bounds__(kThreads)
    WriteSquareSum(const __grid_constant__ FoStep step, const Partial* partials, int64_t count) {
  const double measured = SumRange<1>(partials, 0, count).first;
  if (threadIdx.x != 0) return;
  const bool given = step.given_square_sum && step.stage != FO_ACCUMULATE && ClosesWindow(step);
  *step.square_sum = given ? *step.given_square_sum : measured;
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_CUDA_KERNELS_H_
