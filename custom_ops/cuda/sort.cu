// Sorts a sparse gradient's rows on a GPU. See step/sort.h.
//
// A block takes one tile of the entries. One launch counts each tile's first digits, and then one
// launch for each digit moves the entries, and counts their next digit in the tiles where they
// land. No block waits for another, and the only atomics are counts, so the result is repeatable.
#include <algorithm>

#include "cuda/stream.h"
#include "step/sort.h"

namespace fusedopt::cuda {
namespace {

// A block has a thread for each digit.
constexpr int kWarpSize = 32, kWarps = kDigits / kWarpSize;
// Every block reads every tile's counts, so beyond this many the tiles grow instead.
constexpr int64_t kMaxTiles = 128, kMinTileSize = 2048;

struct Tiles {
  uint32_t size, count;
  uint32_t* counts;  // [passes][count][kDigits]

  __device__ uint32_t& Count(int pass, uint32_t tile, int digit) const {
    return counts[(pass * count + tile) * kDigits + digit];
  }
};

struct Entries {
  int64_t* rows;
  int64_t* order;
};

Tiles TilesOf(int64_t entries) {
  const int64_t rounds = (entries + kMaxTiles * kDigits - 1) / (kMaxTiles * kDigits);
  const int64_t size = std::max(kMinTileSize, rounds * kDigits);
  return {static_cast<uint32_t>(size), static_cast<uint32_t>((entries + size - 1) / size), nullptr};
}

__global__ void __launch_bounds__(kDigits) CountFirstDigits(RowSort sort, Tiles tiles, int passes) {
  __shared__ uint32_t counts[kDigits];
  counts[threadIdx.x] = 0;
  __syncthreads();
  const uint32_t begin = blockIdx.x * tiles.size;
  const uint32_t end = min(begin + tiles.size, static_cast<uint32_t>(sort.entries));
  for (uint32_t i = begin + threadIdx.x; i < end; i += kDigits) {
    atomicAdd(&counts[sort.DigitOf(sort.rows[i], 0)], 1);
  }
  __syncthreads();
  for (int pass = 0; pass < passes; ++pass) {
    tiles.Count(pass, blockIdx.x, threadIdx.x) = pass == 0 ? counts[threadIdx.x] : 0;
  }
}

// Where this tile's first entry with the thread's digit goes: after all smaller digits, and after
// the same digit in earlier tiles.
__device__ uint32_t FirstPlace(const Tiles& tiles, int pass) {
  uint32_t earlier = 0, total = 0;
  for (uint32_t tile = 0; tile < tiles.count; ++tile) {
    if (tile == blockIdx.x) earlier = total;
    total += tiles.Count(pass, tile, threadIdx.x);
  }

  const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  uint32_t up_to_own = total;
  for (unsigned reach = 1; reach < kWarpSize; reach *= 2) {
    const uint32_t before = __shfl_up_sync(~0u, up_to_own, reach);
    if (lane >= reach) up_to_own += before;
  }
  __shared__ uint32_t warp_totals[kWarps];
  if (lane == kWarpSize - 1) warp_totals[warp] = up_to_own;
  __syncthreads();
  for (unsigned other = 0; other < warp; ++other) up_to_own += warp_totals[other];
  return up_to_own - total + earlier;
}

// Each warp takes one stretch of the tile, in order. A null `order` stands for 0, 1, 2 and so on.
__global__ void __launch_bounds__(kDigits)
    MoveByDigit(RowSort sort, Tiles tiles, int pass, bool is_last, const int64_t* rows,
                const int64_t* order, Entries to) {
  const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const uint32_t stretch = tiles.size / kWarps, begin = blockIdx.x * tiles.size + warp * stretch;
  const uint32_t end = min(begin + stretch, static_cast<uint32_t>(sort.entries));

  // First how many of each digit a warp has, and then where its next one goes.
  __shared__ uint32_t places[kWarps][kDigits];
  for (int each = 0; each < kWarps; ++each) places[each][threadIdx.x] = 0;
  __syncthreads();
  for (uint32_t i = begin + lane; i < end; i += kWarpSize) {
    atomicAdd(&places[warp][sort.DigitOf(rows[i], pass)], 1);
  }
  __syncthreads();
  uint32_t next = FirstPlace(tiles, pass);
  for (int each = 0; each < kWarps; ++each) {
    const uint32_t count = places[each][threadIdx.x];
    places[each][threadIdx.x] = next;
    next += count;
  }
  __syncthreads();

  for (uint32_t first = begin; first < end; first += kWarpSize) {
    const uint32_t i = first + lane;
    const bool is_entry = i < end;
    const int64_t row = is_entry ? rows[i] : 0;
    const int digit = is_entry ? sort.DigitOf(row, pass) : -1;
    const unsigned peers = __match_any_sync(~0u, digit);
    const unsigned rank = __popc(peers & ((1u << lane) - 1));
    const uint32_t place = is_entry ? places[warp][digit] + rank : 0;
    __syncwarp();
    if (is_entry) {
      if (rank == 0) places[warp][digit] = place + __popc(peers);
      to.rows[place] = row;
      to.order[place] = order ? order[i] : i;
      if (!is_last) {
        atomicAdd(&tiles.Count(pass + 1, place / tiles.size, sort.DigitOf(row, pass + 1)), 1);
      }
    }
    __syncwarp();
  }
}

}  // namespace
}  // namespace fusedopt::cuda

namespace fusedopt {

// The scratch holds a second place for the entries, and then the counts.
int64_t CudaSortScratchBytes(const RowSort& sort) {
  const int64_t counts = int64_t{sort.Passes()} * cuda::TilesOf(sort.entries).count * kDigits;
  return 2 * sort.entries * sizeof(int64_t) + counts * sizeof(uint32_t);
}

int SortOnCuda(const RowSort& sort, void* scratch, void* stream, FoError* error) {
  if (sort.entries == 0) return 0;
  int64_t* const words = static_cast<int64_t*>(scratch);
  const cuda::Entries result{sort.sorted, sort.order}, spare{words, words + sort.entries};
  cuda::Tiles tiles = cuda::TilesOf(sort.entries);
  tiles.counts = reinterpret_cast<uint32_t*>(words + 2 * sort.entries);

  cuda::Stream queue(stream, error);
  const int passes = sort.Passes();
  queue.Launch(cuda::CountFirstDigits, tiles.count, kDigits, sort, tiles, passes);
  const int64_t* rows = sort.rows;
  const int64_t* order = nullptr;
  for (int pass = 0; pass < passes; ++pass) {
    const int later_passes = passes - 1 - pass;
    const cuda::Entries to = later_passes % 2 == 0 ? result : spare;
    queue.Launch(cuda::MoveByDigit, tiles.count, kDigits, sort, tiles, pass, later_passes == 0,
                 rows, order, to);
    rows = to.rows;
    order = to.order;
  }
  return queue.Close();
}

}  // namespace fusedopt
