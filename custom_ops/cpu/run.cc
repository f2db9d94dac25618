// Runs a step on the CPU: the order of the passes, their chunks, and the sums between them.
#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <vector>

#include "cpu/compression.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/quantization.h"
#include "cpu/staging.h"

namespace fusedopt::cpu {
namespace {

// Chunks depend on the tensor alone and are summed in order, so any thread count gives the same
// bits. Their number is capped, so the memory of a step does not grow with the weights.
constexpr int64_t kChunkElements = 16384;
constexpr int64_t kMaxChunksPerTensor = 1024;

// A thread takes a run of neighbouring chunks, since the prefetchers start afresh at each jump.
constexpr int64_t kMaxRun = 16, kTasksPerThread = 16;

// Less work than this is done before a helper has woken.
constexpr int64_t kElementsPerHelper = 32768;

// A trust ratio reads a tensor twice. Taking a few tensors at a time finds them still in cache.
constexpr int64_t kWaveElementsPerThread = 131072;

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t ItemsPerChunk(Extent extent) {
  const int64_t least = DivideUp(kChunkElements, extent.item_size);
  return least * DivideUp(extent.items, least * kMaxChunksPerTensor);
}

class Runner {
 public:
  Runner(const FoStep& step, const FoThreads* threads)
      : step_(step),
        threads_(threads),
        kernels_(BestKernels(step.rule)),
        sums_(step.tensor_count) {}

  double Run() {
    const int64_t count = step_.tensor_count;
    if (step_.stage == FO_ACCUMULATE) {
      RunPass(kernels_.accumulate, 0, count);
      return 0;
    }
    if (!IsLastMicroStep(step_)) return 0;
    const double square_sum = MeasureGradients();
    if (step_.stage == FO_SCATTER) Scatter(step_, threads_);
    if (step_.stage != FO_UPDATE) return square_sum;

    for (int64_t first = 0, end; first < count; first = end) {
      end = kernels_.probe.run ? WaveEnd(first) : count;
      if (kernels_.probe.run) ProbeTensors(first, end);
      RunPass(kernels_.apply, first, end);
    }
    RunPass(kernels_.average, 0, count);
    RunPass(kernels_.clear_marks, 0, count);
    return square_sum;
  }

  void RunOnShards() {
    const int64_t count = step_.tensor_count;
    const double square_sum = MeasureGradients();
    for (int64_t i = 0; i < count && step_.stage != FO_MEASURE_SHARDS; ++i) {
      sums_[i] = {square_sum, step_.given_sums[2 * i], 0, 0};
      if (step_.stage != FO_APPLY_SHARDS) continue;
      const double* probed = step_.given_sums + 2 * (count + i);
      sums_[i].weight = probed[0], sums_[i].direction = probed[1];
    }
    if (step_.stage == FO_APPLY_SHARDS) {
      RunPass(kernels_.apply, 0, count);
      *step_.square_sum = IsLastMicroStep(step_) ? square_sum : 0;
      return;
    }
    const bool probes = step_.stage == FO_PROBE_SHARDS;
    if (probes && kernels_.probe.run) ProbeTensors(0, count);
    for (int64_t i = 0; i < count; ++i) {
      step_.sums[2 * i] = probes ? sums_[i].weight : sums_[i].gradient;
      step_.sums[2 * i + 1] = sums_[i].direction;
    }
  }

 private:
  double MeasureGradients() {
    double total = 0;
    if (NeedsMeasure(step_)) {
      RunPass(kernels_.measure, 0, step_.tensor_count);
      for (size_t i = 0; i < chunks_.size(); ++i) {
        sums_[chunks_[i].tensor].gradient += partials_[i].first;
      }
      for (const Sums& sums : sums_) total += sums.gradient;
    }
    if (step_.given_square_sum) total = *step_.given_square_sum;
    for (Sums& sums : sums_) sums.all_gradients = total;
    return total;
  }

  void ProbeTensors(int64_t first, int64_t end) {
    for (const Kernel& kernel : kernels_.factors) {
      if (kernel.run) RunPass(kernel, first, end);
    }
    RunPass(kernels_.probe, first, end);
    for (size_t i = 0; i < chunks_.size(); ++i) {
      sums_[chunks_[i].tensor].weight += partials_[i].first;
      sums_[chunks_[i].tensor].direction += partials_[i].second;
    }
    backwards_ = true;
  }

  int64_t ThreadCount() const { return threads_ ? std::max(threads_->count, 1) : 1; }

  int64_t WaveEnd(int64_t first) const {
    int64_t room = kWaveElementsPerThread * ThreadCount();
    while (first < step_.tensor_count && room > 0) room -= step_.tensors[first++].size;
    return first;
  }

  void RunPass(Kernel kernel, int64_t first, int64_t end) {
    chunks_.clear();
    int64_t elements = 0;
    for (int64_t index = first; index < end; ++index) {
      const FoTensor& tensor = step_.tensors[index];
      const Extent extent = ExtentOf(kernel.walk_of(step_, tensor), tensor);
      const int64_t stride = ItemsPerChunk(extent);
      for (int64_t begin = 0; begin < extent.items; begin += stride) {
        chunks_.push_back({index, begin, std::min(begin + stride, extent.items)});
      }
      elements += extent.items * extent.item_size;
    }
    const int64_t count = chunks_.size();
    const bool backwards = backwards_;
    backwards_ = false;
    if (count == 0) return;
    partials_.resize(count);
    const int64_t run = std::clamp<int64_t>(count / (kTasksPerThread * ThreadCount()), 1, kMaxRun);
    const int64_t tasks = DivideUp(count, run);
    ParallelFor(threads_, elements / kElementsPerHelper, tasks, [&](int64_t task) {
      const int64_t begin = (backwards ? tasks - 1 - task : task) * run;
      for (int64_t i = begin; i < std::min(begin + run, count); ++i) {
        const Chunk& chunk = chunks_[i];
        const FoTensor& tensor = step_.tensors[chunk.tensor];
        const Sums& sums = sums_[chunk.tensor];
        partials_[i] = kernel.uses.is_staged && IsLowPrecision(tensor)
                           ? RunStaged(kernels_, kernel, step_, chunk, sums)
                           : kernel.run(step_, tensor, chunk, sums);
      }
    });
  }

  const FoStep& step_;
  const FoThreads* threads_;
  const Kernels kernels_;
  std::vector<Sums> sums_;
  std::vector<Chunk> chunks_;
  std::vector<Partial> partials_;
  bool backwards_ = false;  // The next pass starts with what the last one left in cache.
};

bool RowsAreValid(const FoTensor& tensor, FoError* error) {
  if (tensor.source != FO_SPARSE || tensor.row_size == 0) return true;
  const int64_t row_count = RowCount(tensor);
  for (int64_t i = 0; i < tensor.entries; ++i) {
    const int64_t row = tensor.rows[i];
    if (row != FO_NO_ROW && (row < 0 || row >= row_count)) {
      std::snprintf(error->message, sizeof(error->message),
                    "its sparse gradient has index %" PRId64 ", which is not in [0, %" PRId64 ")",
                    row, row_count);
      return false;
    }
    if (i > 0 && row < tensor.rows[i - 1]) {
      std::snprintf(error->message, sizeof(error->message), "its rows are not sorted");
      return false;
    }
  }
  return true;
}

}  // namespace
}  // namespace fusedopt::cpu

int fo_cpu_run(const FoStep* step, const FoThreads* threads, FoError* error) {
  if (!fo_cpu_instruction_set()) {
    *error = {-1, "TF_FUSEDOPT_MAX_ISA must be avx512, avx2 or baseline"};
    return 1;
  }
  for (error->tensor = 0; error->tensor < step->tensor_count; ++error->tensor) {
    if (!fusedopt::cpu::RowsAreValid(step->tensors[error->tensor], error)) return 1;
  }
  if (step->stage == FO_SELECT) {
    fusedopt::cpu::Select(*step, threads);
  } else if (step->stage >= FO_QUANTIZE) {
    fusedopt::cpu::RunCodec(*step, threads);
  } else if (step->stage >= FO_MEASURE_SHARDS) {
    fusedopt::cpu::Runner(*step, threads).RunOnShards();
  } else {
    const double square_sum = fusedopt::cpu::Runner(*step, threads).Run();
    if (step->square_sum) *step->square_sum = square_sum;
  }
  return 0;
}
