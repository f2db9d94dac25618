// FO_SELECT and FO_SCATTER on a GPU.
//
// Selection finds each tensor's kth largest magnitude digit by digit, with a histogram for each.
// It then counts what each chunk keeps, so that the entries can be written in order. The atomics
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
constexpr int64_t kEntriesPerScatterBlock = 2 * kThreads;

// In the scratch, for each tensor.
struct Search {
  uint32_t prefix;  // The digits found so far.
  uint32_t wanted;  // How many elements with that prefix are kept.
  uint32_t bins[kBins];
};

// Two counts in one word, so that one scan serves both.
constexpr uint64_t kOneAbove = uint64_t{1} << 32, kOneEqual = 1;

struct EntryJob : Job {
  int64_t first_word;
};
using EntryBatch = BatchOf<EntryJob>;
static_assert(sizeof(FoStep) + 4 * sizeof(void*) + sizeof(EntryBatch) <= kMaxArgumentBytes);

struct Scanned {
  uint64_t before, total;
};

// All threads of the block call it.
__device__ __forceinline__ Scanned BlockScan(uint64_t own) {
  __shared__ uint64_t of_warp[kWarps];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  unsigned long long through = own;
  FO_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const unsigned long long earlier = __shfl_up_sync(~0u, through, distance);
    if (lane >= distance) through += earlier;
  }
  if (lane == kWarpSize - 1) of_warp[warp] = through;
  __syncthreads();
  Scanned scanned{through - own, 0};
  FO_UNROLL for (int i = 0; i < kWarps; ++i) {
    if (i < warp) scanned.before += of_warp[i];
    scanned.total += of_warp[i];
  }
  __syncthreads();  // The next call writes of_warp again.
  return scanned;
}

struct Assignment {
  const EntryJob& job;
  int64_t chunk;
  Share share;
};

__device__ __forceinline__ Assignment AssignmentOf(const EntryBatch& batch) {
  const int position = JobOfBlock(batch);
  const EntryJob& job = batch.jobs[position];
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
    const P values = P::Load(Residual(tensor), FO_FLOAT32, offset, count);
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
    StartSearch(const __grid_constant__ EntryBatch batch, Search* searches) {
  const EntryJob& job = batch.jobs[blockIdx.x];
  Search& search = searches[job.index];
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) search.bins[bin] = 0;
  if (threadIdx.x == 0) search.prefix = 0, search.wanted = job.tensor.entries;
}

static __global__ void __launch_bounds__(kThreads)
    CountDigits(const __grid_constant__ EntryBatch batch, Search* searches, Digit digit) {
  __shared__ uint32_t bins[kBins];
  const Assignment own = AssignmentOf(batch);
  Search& search = searches[own.job.index];
  const uint32_t prefix = search.prefix;
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) bins[bin] = 0;
  __syncthreads();
  VisitMagnitudes(own.job.tensor, own.share, [&](uint32_t magnitude) {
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
    PickDigit(const __grid_constant__ EntryBatch batch, Search* searches, Digit digit) {
  Search& search = searches[batch.jobs[blockIdx.x].index];
  const uint32_t wanted = search.wanted;
  const int top = kBins - 1 - threadIdx.x * kBinsPerThread;
  uint64_t own = 0;
  for (int i = 0; i < kBinsPerThread; ++i) own += search.bins[top - i];
  uint64_t larger = BlockScan(own).before;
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
    CountKept(const __grid_constant__ EntryBatch batch, const Search* searches, uint64_t* counts) {
  const Assignment own = AssignmentOf(batch);
  const uint32_t least = searches[own.job.index].prefix;
  uint64_t count = 0;
  VisitMagnitudes(own.job.tensor, own.share,
                  [&](uint32_t magnitude) { count += CountOf(magnitude, least); });
  const uint64_t total = BlockScan(count).total;
  if (threadIdx.x == 0) counts[own.job.first_partial + own.chunk] = total;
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
    values[i / kLanes] = P::Load(Residual(tensor), FO_FLOAT32, first + i, count);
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
    WriteEntries(const __grid_constant__ FoStep step, const __grid_constant__ EntryBatch batch,
                 const Search* searches, const uint64_t* counts) {
  const Assignment own = AssignmentOf(batch);
  const FoTensor& tensor = own.job.tensor;
  const int64_t begin = own.share.begin, end = own.share.end;
  uint32_t* entries = step.packed + own.job.first_word;
  if (!TakesPart(step, own.job.index)) {
    const int64_t words = WordsOfEntries(tensor.size, tensor.entries);
    // There may be a few more words than elements.
    const int64_t last = end < tensor.size && end < words ? end : words;
    for (int64_t i = begin + threadIdx.x; i < last; i += kThreads) entries[i] = 0;
    return;
  }
  const uint32_t least = searches[own.job.index].prefix, ties = searches[own.job.index].wanted;
  counts += own.job.first_partial;
  uint64_t earlier = 0;
  for (int64_t i = threadIdx.x; i < own.chunk; i += kThreads) earlier += counts[i];
  earlier = BlockScan(earlier).total;

  const auto kept = [&](uint64_t counted) {
    const uint32_t above = counted >> 32, equal = counted;
    return above + (equal < ties ? equal : ties);
  };
  static_assert(FO_SEGMENT % kChunkElements == 0 &&
                kChunkElements == kThreads * Candidates::kElements);
  for (int64_t tile = begin; tile < end; tile += kChunkElements) {
    if (threadIdx.x == 0 && tile > 0 && tile % FO_SEGMENT == 0) {
      entries[tensor.entries + tile / FO_SEGMENT - 1] = kept(earlier);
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
        entries[kept(before)] = TakeEntry(step, tensor, first + i);
      }
      before += is_above ? kOneAbove : kOneEqual;
    }
    earlier += scanned.total;
  }
}

static __global__ void __launch_bounds__(kThreads, 1)
    ScatterEntries(const __grid_constant__ FoStep step, const __grid_constant__ EntryBatch batch) {
  const Assignment own = AssignmentOf(batch);
  if (!TakesPart(step, own.job.index)) return;
  for (int64_t replica = 0; replica < step.replicas; ++replica) {
    ScatterReplica(step, own.job.tensor, own.job.index, own.job.first_word, replica, own.share);
    __syncthreads();  // The next replica's entry for an element may fall to another thread.
  }
}

// Calls launch(batch, blocks) until it has had every tensor with entries. Returns all the blocks.
template <class Launch>
int64_t ForEachEntryBatch(const FoStep& step, Launch launch) {
  int64_t first_word = 0, first_chunk = 0;
  BatchFiller<EntryJob, Launch> filler(launch);
  for (int64_t i = 0; i < step.tensor_count; ++i) {
    const FoTensor& tensor = step.tensors[i];
    if (tensor.entries == 0) continue;
    const int64_t wanted =
        step.stage == FO_SELECT
            ? kChunkElements * DivideUp(tensor.size, kChunkElements * kMaxSelectChunks)
            : DivideUp(tensor.size, DivideUp(tensor.entries, kEntriesPerScatterBlock));
    const uint32_t per_chunk = std::min<int64_t>(wanted, int64_t{1} << 31);
    const int64_t chunks = DivideUp(tensor.size, per_chunk);
    const uint32_t index = i, first_partial = first_chunk;
    filler.Add({{tensor, per_chunk, 0, index, first_partial}, first_word}, chunks);
    first_word += WordsOfEntries(tensor.size, tensor.entries);
    first_chunk += chunks;
  }
  filler.Flush();
  return first_chunk;
}

// The scratch is a Search for each tensor, then a count for each chunk.
inline int64_t SelectScratchBytes(const FoStep& step) {
  const int64_t chunks = ForEachEntryBatch(step, [](const EntryBatch&, unsigned) {});
  return step.tensor_count * sizeof(Search) + chunks * sizeof(uint64_t);
}

inline void Select(const FoStep& step, void* scratch, Stream& stream) {
  Search* const searches = static_cast<Search*>(scratch);
  uint64_t* const counts = reinterpret_cast<uint64_t*>(searches + step.tensor_count);
  ForEachEntryBatch(step, [&](const EntryBatch& batch, unsigned blocks) {
    stream.Launch(StartSearch, batch.count, kThreads, batch, searches);
    for (const Digit digit : kDigits) {
      stream.Launch(CountDigits, blocks, kThreads, batch, searches, digit);
      stream.Launch(PickDigit, batch.count, kThreads, batch, searches, digit);
    }
    stream.Launch(CountKept, blocks, kThreads, batch, searches, counts);
    stream.Launch(WriteEntries, blocks, kThreads, step, batch, searches, counts);
  });
}

inline void Scatter(const FoStep& step, Stream& stream) {
  ForEachEntryBatch(step, [&](const EntryBatch& batch, unsigned blocks) {
    stream.Launch(ScatterEntries, blocks, kThreads, step, batch);
  });
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_CUDA_COMPRESSION_H_
