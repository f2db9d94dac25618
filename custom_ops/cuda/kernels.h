// The kernels: one runs any pass of step/passes.h, and two work between the passes.
//
// There are no atomics. Each sum is taken in an order that only the sizes decide.
#ifndef FUSEDOPT_CUDA_KERNELS_H_
#define FUSEDOPT_CUDA_KERNELS_H_

#include <cuda_runtime.h>

#include <type_traits>

#include "cuda/any_rule.h"
#include "cuda/form.h"
#include "cuda/plan.h"
#include "step/passes.h"

namespace fusedopt::cuda {

constexpr int kWarps = kThreads / kWarpSize;

// How many members of its Partial a pass fills.
template <class Pass>
constexpr int kSumsOf = 0;
template <>
inline constexpr int kSumsOf<Measure> = 1;
template <class Rule, bool kLowPrecision>
constexpr int kSumsOf<Probe<Rule, kLowPrecision>> = 2;

// What all threads of a tensor's probe and update would otherwise compute alike.
struct alignas(sizeof(Partial)) Prepared {
  Scalars scalars;
  AnyRule rule;
};

// Arrays in the scratch. Those for each tensor are null unless an earlier launch has filled them.
struct Workspace {
  Partial* partials;        // For each chunk.
  const Partial* measured;  // For each tensor, as are the rest.
  const Partial* probed;
  Prepared* prepared;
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

__device__ __forceinline__ Sums SumsOf(const Workspace& workspace, int64_t index, double total) {
  const Partial measured = workspace.measured ? workspace.measured[index] : Partial{};
  const Partial probed = workspace.probed ? workspace.probed[index] : Partial{};
  return {total, measured.first, probed.first, probed.second};
}

// The rule of a pass that has one.
template <class Pass>
struct RuleOf {
  using Type = void;
};
template <template <class, bool> class Pass, class Rule>
struct RuleOf<Pass<Rule, true>> {
  using Type = Rule;
};

template <class Pass, class Form>
__device__ __forceinline__ Partial RunShare(const FoStep& step, const Workspace& workspace,
                                            const Job& job, Share share) {
  using P = Pack<Form::kIsFast>;
  using Rule = typename RuleOf<Pass>::Type;
  FoTensor tensor = Form::Assume(job.tensor);
  const Sums sums = SumsOf(workspace, job.index, *step.square_sum);
  if constexpr (!std::is_void_v<Rule>) {
    const Prepared& prepared = workspace.prepared[job.index];
    const Rule rule = prepared.rule.As<Rule>();
    return Pass::template RunWith<P>(rule, prepared.scalars, tensor, share, sums);
  } else {
    // With no regularizer this pass reads one array, and one load a thread is too few to keep the
    // memory busy. Eight overlap, once the branches on the weight and on the type are gone.
    if constexpr (std::is_same_v<Pass, Measure> && Form::kIsFast) {
      const auto unrolled = [&](FoType type) FO_LAMBDA {
        tensor.gradient = DenseGradient(tensor), tensor.gradient_type = type;
        tensor.flags = 0, tensor.source = FO_DENSE;
        return Pass::template Run<Pack<true, 8>>(step, tensor, job.index, share, sums);
      };
      if (IsDense(tensor) && !(tensor.flags & (FO_PENALIZED | FO_REGULARIZED))) {
        const int type = DenseType(tensor);
        if (type == FO_FLOAT32) return unrolled(FO_FLOAT32);
        return type == FO_FLOAT16 ? unrolled(FO_FLOAT16) : unrolled(FO_BFLOAT16);
      }
    }
    return Pass::template Run<P>(step, tensor, job.index, share, sums);
  }
}

template <class Pass, class Form>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Pass, Form>)
    RunPass(const __grid_constant__ FoStep step, const Workspace workspace,
            const __grid_constant__ Batch batch) {
  const int position = JobOfBlock(batch);
  const Job& job = batch.jobs[position];
  const Walk walk = Form::kIsFast ? Walk::kElements : Pass::WalkOf(step, job.tensor);
  const int64_t items = ExtentOf(walk, job.tensor).items;
  const uint32_t chunk = job.first_chunk + blockIdx.x - batch.first_block[position];
  const int64_t begin = int64_t{chunk} * job.items_per_chunk, end = begin + job.items_per_chunk;
  const Share share{begin, end < items ? end : items, static_cast<int>(threadIdx.x), kThreads};

  [[maybe_unused]] const Partial mine = RunShare<Pass, Form>(step, workspace, job, share);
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

// One block, which adds up Measure's `count` partials into the step's result. With that it
// prepares each tensor, if the workspace has a place for them.
static __global__ void __launch_bounds__(kThreads, 1)
    Prepare(const __grid_constant__ FoStep step, const Workspace workspace, int64_t count) {
  __shared__ double total;
  const double measured = SumRange<1>(workspace.partials, 0, count).first;
  if (threadIdx.x == 0) {
    const bool given =
        step.given_square_sum && step.stage != FO_ACCUMULATE && IsLastMicroStep(step);
    *step.square_sum = total = given ? *step.given_square_sum : measured;
  }
  if (!workspace.prepared) return;
  __syncthreads();
  for (int64_t index = threadIdx.x; index < step.tensor_count; index += kThreads) {
    const Sums sums = SumsOf(workspace, index, total);
    workspace.prepared[index] = {Scalars(step, index, sums), AnyRule(step, index)};
  }
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_CUDA_KERNELS_H_
