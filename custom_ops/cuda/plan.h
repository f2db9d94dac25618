// Which block of which launch takes which chunk, and where its sums go. Computed on the host.
//
// The tables travel as kernel arguments. A CUDA graph keeps its own copy of those, whereas a table
// copied from host memory would be read again at each replay, long after it was freed.
#ifndef FUSEDOPT_CUDA_PLAN_H_
#define FUSEDOPT_CUDA_PLAN_H_

#include <cuda_runtime.h>

#include <algorithm>
#include <vector>

#include "cuda/form.h"
#include "step/passes.h"

namespace fusedopt::cuda {

constexpr int kThreads = 256;

// Eight packs a thread pay for reading the step's scalars, and still leave ResNet-50 with several
// times the blocks that an H100 holds at once. Chunks depend on the tensor alone, so the sums have
// the same bits on every GPU.
constexpr int64_t kChunkElements = 8192;
// Larger tensors get larger chunks. This bounds the scratch, and keeps a grid within 32 bits.
constexpr int64_t kMaxChunksPerTensor = 16384;

constexpr int kMaxArgumentBytes = CUDART_VERSION >= 12010 ? 32764 : 4096;

// One tensor's part in a pass.
struct Job {
  FoTensor tensor;
  // Of 32 bits, which fits BERT-large into two launches.
  uint32_t items_per_chunk;
  uint32_t first_chunk;  // Of the tensor's, in this launch.
  uint32_t index;        // In the step.
  uint32_t first_partial;
};

// One launch of a pass, with a block for each chunk.
template <class AnyJob>
struct BatchOf {
  // The rest of the space is for the kernel's other arguments.
  static constexpr int kCapacity = (kMaxArgumentBytes - 256) / (sizeof(AnyJob) + sizeof(uint32_t));

  int count;
  uint32_t first_block[kCapacity + 1];  // Strictly ascending, up to the size of the grid.
  AnyJob jobs[kCapacity];
};
using Batch = BatchOf<Job>;

// Calls launch(batch, blocks) whenever a batch is full, and for the rest at Flush.
template <class AnyJob, class Launch>
class BatchFiller {
 public:
  explicit BatchFiller(Launch launch) : launch_(launch) {
    batch_.count = batch_.first_block[0] = 0;
  }

  void Add(const AnyJob& job, int64_t blocks) {
    batch_.jobs[batch_.count] = job;
    batch_.first_block[batch_.count + 1] = batch_.first_block[batch_.count] + blocks;
    if (++batch_.count == BatchOf<AnyJob>::kCapacity) Flush();
  }

  void Flush() {
    if (batch_.count > 0) launch_(batch_, batch_.first_block[batch_.count]);
    batch_.count = 0;
  }

 private:
  Launch launch_;
  BatchOf<AnyJob> batch_;
};

// One launch that adds up partials, with a block for each tensor. It fits any toolkit's limit.
struct Segments {
  static constexpr int kCapacity = 500;

  int64_t first_partial[kCapacity + 1];
};

inline int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline uint32_t ItemsPerChunk(Extent extent) {
  const int64_t least = DivideUp(kChunkElements, extent.item_size);
  return least * std::max<int64_t>(DivideUp(extent.items, least * kMaxChunksPerTensor), 1);
}

// The chunks of one pass, numbered in the order of the tensors. That number is also the place of a
// chunk's partial, so no sum depends on how the tensors fall into launches.
class Plan {
 public:
  using WalkOf = Walk (*)(const FoStep&, const FoTensor&);

  Plan(const FoStep& step, WalkOf walk_of)
      : step_(step),
        walk_of_(walk_of),
        items_per_chunk_(step.tensor_count),
        first_chunk_(step.tensor_count + 1) {
    for (int64_t i = 0; i < step.tensor_count; ++i) {
      const Extent extent = ExtentOf(walk_of(step, step.tensors[i]), step.tensors[i]);
      items_per_chunk_[i] = ItemsPerChunk(extent);
      first_chunk_[i + 1] = first_chunk_[i] + DivideUp(extent.items, items_per_chunk_[i]);
    }
  }

  int64_t chunk_count() const { return first_chunk_.back(); }

  // A tensor's chunks [first, end).
  struct Range {
    uint32_t first, end;
  };

  uint32_t Chunks(int64_t index) const { return first_chunk_[index + 1] - first_chunk_[index]; }

  // How many of the tensor's first chunks a fast form can take.
  uint32_t FastChunks(int64_t index) const {
    const FoTensor& tensor = step_.tensors[index];
    if (!SuitsFastForms(walk_of_(step_, tensor), tensor)) return 0;
    return EndsWhole(tensor) ? Chunks(index) : Chunks(index) - 1;
  }

  // Calls launch(batch, blocks) until it has had range_of(index) of each tensor.
  template <class RangeOf, class Launch>
  void ForEachBatch(RangeOf range_of, Launch launch) const {
    BatchFiller<Job, Launch> filler(launch);
    for (uint32_t i = 0; i < step_.tensor_count; ++i) {
      const auto [first, end] = range_of(i);
      if (first == end) continue;
      filler.Add({step_.tensors[i], items_per_chunk_[i], first, i, first_chunk_[i]}, end - first);
    }
    filler.Flush();
  }

  // Calls launch(segments, first tensor, tensors) until it has had every tensor, with work or not.
  template <class Launch>
  void ForEachSegments(Launch launch) const {
    for (int64_t first = 0; first < step_.tensor_count; first += Segments::kCapacity) {
      const int count = std::min<int64_t>(Segments::kCapacity, step_.tensor_count - first);
      Segments segments{};
      std::copy_n(&first_chunk_[first], count + 1, segments.first_partial);
      launch(segments, first, count);
    }
  }

 private:
  const FoStep& step_;
  const WalkOf walk_of_;
  std::vector<uint32_t> items_per_chunk_, first_chunk_;
};

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_CUDA_PLAN_H_
