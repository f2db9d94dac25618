// Top-k compression, FO_SELECT and FO_SCATTER, on a GPU.
//
// Selection finds each tensor's kth largest magnitude digit by digit, with a histogram for each.
// It then counts what each chunk keeps, so that the values can be written in order. The atomics
// only count, so their order changes nothing.
#ifndef FUSEDOPT_CUDA_COMPRESSION_H_
#define FUSEDOPT_CUDA_COMPRESSION_H_

#include <cuda_runtime.h>

#include "cuda/kernels.h"
#include "cuda/stream.h"
#include "step/compression.h"

namespace fusedopt::cuda {

struct Digit {
  int shift, bits;
};
constexpr Digit kDigits[] = {{20, 11}, {10, 10}, {0, 10}};
constexpr int kBins = 2048, kBinsPerThread = kBins / kThreads;

// A block adds up the counts of all chunks before its own, so there must be few.
constexpr int64_t kMaxSelectChunks = 2048;
constexpr int64_t kValuesPerScatterBlock = 2 * kThreads;

// In the scratch, for each tensor.
struct Search {
  uint32_t prefix;  // The digits found so far.
  uint32_t wanted;  // How many elements with that prefix are kept.
  uint32_t bins[kBins];
};

// Two counts in one word, so that one scan serves both.
constexpr uint64_t kOneAbove = uint64_t{1} << 32, kOneEqual = 1;

struct TopKJob : Job {
  int64_t first_word;
};
using TopKBatch = BatchOf<TopKJob>;
static_assert(sizeof(FoStep) + 4 * sizeof(void*) + sizeof(TopKBatch) <= kMaxArgumentBytes);

struct Scanned {
  uint64_t before, total;
};

// All threads of the block call it.
__device__ __forceinline__ Scanned BlockScan(uint64_t count) {
  __shared__ uint64_t of_warp[kWarps];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  unsigned long long through = count;
  FO_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const unsigned long long earlier = __shfl_up_sync(~0u, through, distance);
    if (lane >= distance) through += earlier;
  }
  if (lane == kWarpSize - 1) of_warp[warp] = through;
  __syncthreads();
  Scanned scanned{through - count, 0};
  FO_UNROLL for (int i = 0; i < kWarps; ++i) {
    if (i < warp) scanned.before += of_warp[i];
    scanned.total += of_warp[i];
  }
  __syncthreads();  // The next call writes of_warp again.
  return scanned;
}

struct Assignment {
  const TopKJob& job;
  int64_t chunk;
  Share share;
};

__device__ __forceinline__ Assignment AssignmentOf(const TopKBatch& batch) {
  const int position = JobOfBlock(batch);
  const TopKJob& job = batch.jobs[position];
  const int64_t chunk = blockIdx.x - batch.first_block[position];
  const int64_t begin = chunk * job.items_per_chunk, end = begin + job.items_per_chunk;
  const int thread = threadIdx.x;
  return {job, chunk, {begin, end < job.tensor.size ? end : job.tensor.size, thread, kThreads}};
}

template <class Visitor>
__device__ __forceinline__ void VisitMagnitudes(const FoTensor& tensor, Share share,
                                                Visitor visit) {
  using P = Pack<false>;
  for (int64_t offset = share.begin + share.thread * P::kLanes; offset < share.end;
       offset += kThreads * P::kLanes) {
    const int count = share.end - offset < P::kLanes ? share.end - offset : P::kLanes;
    const P values = P::Load(ErrorFeedback(tensor), FO_FLOAT32, offset, count);
    FO_UNROLL for (int i = 0; i < P::kLanes; ++i) {
      if (i < count) visit(Magnitude(values.lanes[i]));
    }
  }
}

__device__ __forceinline__ uint64_t CountOf(uint32_t magnitude, uint32_t least) {
  return magnitude > least ? kOneAbove : magnitude == least ? kOneEqual : 0;
}

// A block for each tensor.
static __global__ void __launch_bounds__(kThreads)
    StartSearch(const __grid_constant__ TopKBatch batch, Search* searches) {
  const TopKJob& job = batch.jobs[blockIdx.x];
  Search& search = searches[job.index];
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) search.bins[bin] = 0;
  if (threadIdx.x == 0) search.prefix = 0, search.wanted = job.tensor.top_k;
}

static __global__ void __launch_bounds__(kThreads)
    CountDigits(const __grid_constant__ TopKBatch batch, Search* searches, Digit digit) {
  __shared__ uint32_t bins[kBins];
  const Assignment work = AssignmentOf(batch);
  Search& search = searches[work.job.index];
  const uint32_t prefix = search.prefix;
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) bins[bin] = 0;
  __syncthreads();
  VisitMagnitudes(work.job.tensor, work.share, [&](uint32_t magnitude) {
    const uint32_t leading = magnitude >> digit.shift;
    if (leading >> digit.bits == prefix) atomicAdd(&bins[leading & ((1u << digit.bits) - 1)], 1u);
  });
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
    if (bins[bin] > 0) atomicAdd(&search.bins[bin], bins[bin]);
  }
}

// A block for each tensor. Its threads share the bins from the top down.
static __global__ void __launch_bounds__(kThreads)
    PickDigit(const __grid_constant__ TopKBatch batch, Search* searches, Digit digit) {
  Search& search = searches[batch.jobs[blockIdx.x].index];
  const uint32_t wanted = search.wanted;
  const int top = kBins - 1 - threadIdx.x * kBinsPerThread;
  uint64_t in_bins = 0;
  for (int i = 0; i < kBinsPerThread; ++i) in_bins += search.bins[top - i];
  uint64_t larger = BlockScan(in_bins).before;
  for (int i = 0; i < kBinsPerThread; ++i) {
    const uint32_t count = search.bins[top - i];
    if (larger < wanted && wanted <= larger + count) {
      search.prefix = search.prefix << digit.bits | (top - i);
      search.wanted = wanted - larger;
    }
    larger += count;
    search.bins[top - i] = 0;
  }
}

static __global__ void __launch_bounds__(kThreads)
    CountKept(const __grid_constant__ TopKBatch batch, const Search* searches, uint64_t* counts) {
  const Assignment work = AssignmentOf(batch);
  const uint32_t least = searches[work.job.index].prefix;
  uint64_t count = 0;
  VisitMagnitudes(work.job.tensor, work.share,
                  [&](uint32_t magnitude) { count += CountOf(magnitude, least); });
  const uint64_t total = BlockScan(count).total;
  if (threadIdx.x == 0) counts[work.job.first_partial + work.chunk] = total;
}

// A bit for each of one thread's neighbouring elements, so that few scans serve a chunk.
struct Candidates {
  static constexpr int kElements = 32;

  uint32_t above, equal;
};

__device__ __forceinline__ Candidates CandidatesAt(const FoTensor& tensor, int64_t first,
                                                   uint32_t least) {
  using P = Pack<false>;
  const int64_t left = tensor.size - first;
  const int present = left < 0 ? 0 : left < Candidates::kElements ? left : Candidates::kElements;
  P values[Candidates::kElements / kLanes];
  FO_UNROLL for (int i = 0; i < Candidates::kElements; i += kLanes) {
    const int count = present - i < kLanes ? present - i : kLanes;
    values[i / kLanes] = P::Load(ErrorFeedback(tensor), FO_FLOAT32, first + i, count);
  }
  Candidates found{};
  FO_UNROLL for (int i = 0; i < Candidates::kElements; ++i) {
    const uint32_t magnitude = Magnitude(values[i / kLanes].lanes[i % kLanes]);
    found.above |= uint32_t{magnitude > least} << i;
    found.equal |= uint32_t{magnitude == least && i < present} << i;
  }
  return found;
}

static __global__ void __launch_bounds__(kThreads, 1)
    WriteTopK(const __grid_constant__ FoStep step, const __grid_constant__ TopKBatch batch,
              const Search* searches, const uint64_t* counts) {
  const Assignment work = AssignmentOf(batch);
  const FoTensor& tensor = work.job.tensor;
  const int64_t begin = work.share.begin, end = work.share.end;
  uint32_t* words = step.packed + work.job.first_word;
  if (!TakesPart(step, work.job.index)) {
    const int64_t count = WordsOfTopK(tensor.size, tensor.top_k);
    // There may be a few more words than elements.
    const int64_t last = end < tensor.size && end < count ? end : count;
    for (int64_t i = begin + threadIdx.x; i < last; i += kThreads) words[i] = 0;
    return;
  }
  const uint32_t least = searches[work.job.index].prefix, ties = searches[work.job.index].wanted;
  counts += work.job.first_partial;
  uint64_t earlier = 0;
  for (int64_t i = threadIdx.x; i < work.chunk; i += kThreads) earlier += counts[i];
  earlier = BlockScan(earlier).total;

  const auto kept = [&](uint64_t counted) {
    const uint32_t above = counted >> 32, equal = counted;
    return above + (equal < ties ? equal : ties);
  };
  static_assert(FO_SEGMENT % kChunkElements == 0 &&
                kChunkElements == kThreads * Candidates::kElements);
  for (int64_t tile = begin; tile < end; tile += kChunkElements) {
    if (threadIdx.x == 0 && tile > 0 && tile % FO_SEGMENT == 0) {
      words[tensor.top_k + tile / FO_SEGMENT - 1] = kept(earlier);
    }
    const int64_t first = tile + threadIdx.x * Candidates::kElements;
    const Candidates found = CandidatesAt(tensor, first, least);
    const Scanned scanned =
        BlockScan(__popc(found.above) * kOneAbove + __popc(found.equal) * kOneEqual);
    uint64_t before = earlier + scanned.before;
    for (uint32_t rest = found.above | found.equal; rest != 0; rest &= rest - 1) {
      const int i = __ffs(rest) - 1;
      const bool is_above = found.above >> i & 1;
      if (is_above || static_cast<uint32_t>(before) < ties) {
        words[kept(before)] = TakeValue(tensor, first + i);
      }
      before += is_above ? kOneAbove : kOneEqual;
    }
    earlier += scanned.total;
  }
}

static __global__ void __launch_bounds__(kThreads, 1)
    ScatterTopK(const __grid_constant__ FoStep step, const __grid_constant__ TopKBatch batch) {
  const Assignment work = AssignmentOf(batch);
  if (!TakesPart(step, work.job.index)) return;
  for (int64_t replica = 0; replica < step.replicas; ++replica) {
    ScatterReplica(step, work.job.tensor, work.job.index, work.job.first_word, replica, work.share);
    __syncthreads();  // The next replica's value for an element may fall to another thread.
  }
}

// Calls launch(batch, blocks) until it has had every tensor that sends. Returns all the blocks.
template <class Launch>
int64_t ForEachTopKBatch(const FoStep& step, Launch launch) {
  int64_t first_word = 0, first_chunk = 0;
  BatchFiller<TopKJob, Launch> filler(launch);
  for (int64_t i = 0; i < step.tensor_count; ++i) {
    const FoTensor& tensor = step.tensors[i];
    if (tensor.top_k == 0) continue;
    const int64_t wanted =
        step.stage == FO_SELECT
            ? kChunkElements * DivideUp(tensor.size, kChunkElements * kMaxSelectChunks)
            : DivideUp(tensor.size, DivideUp(tensor.top_k, kValuesPerScatterBlock));
    const uint32_t per_chunk = std::min<int64_t>(wanted, int64_t{1} << 31);
    const int64_t chunks = DivideUp(tensor.size, per_chunk);
    const uint32_t index = i, first_partial = first_chunk;
    filler.Add({{tensor, per_chunk, 0, index, first_partial}, first_word}, chunks);
    first_word += WordsOfTopK(tensor.size, tensor.top_k);
    first_chunk += chunks;
  }
  filler.Flush();
  return first_chunk;
}

// The scratch is a Search for each tensor, then a count for each chunk.
inline int64_t SelectScratchBytes(const FoStep& step) {
  const int64_t chunks = ForEachTopKBatch(step, [](const TopKBatch&, unsigned) {});
  return step.tensor_count * sizeof(Search) + chunks * sizeof(uint64_t);
}

inline void Select(const FoStep& step, void* scratch, Stream& stream) {
  Search* const searches = static_cast<Search*>(scratch);
  uint64_t* const counts = reinterpret_cast<uint64_t*>(searches + step.tensor_count);
  ForEachTopKBatch(step, [&](const TopKBatch& batch, unsigned blocks) {
    stream.Launch(StartSearch, batch.count, kThreads, batch, searches);
    for (const Digit digit : kDigits) {
      stream.Launch(CountDigits, blocks, kThreads, batch, searches, digit);
      stream.Launch(PickDigit, batch.count, kThreads, batch, searches, digit);
    }
    stream.Launch(CountKept, blocks, kThreads, batch, searches, counts);
    stream.Launch(WriteTopK, blocks, kThreads, step, batch, searches, counts);
  });
}

inline void Scatter(const FoStep& step, Stream& stream) {
  ForEachTopKBatch(step, [&](const TopKBatch& batch, unsigned blocks) {
    stream.Launch(ScatterTopK, blocks, kThreads, step, batch);
  });
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_CUDA_COMPRESSION_H_
