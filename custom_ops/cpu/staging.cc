// Runs a pass on low-precision state, one float32 tile at a time. See cpu/staging.h.
#include "cpu/staging.h"

#include <algorithm>
#include <vector>

namespace fusedopt::cpu {
namespace {

class Stager {
 public:
  Stager(const Kernels& kernels, const Kernel& kernel, const FoStep& step, const FoTensor& tensor,
         int64_t capacity)
      : kernels_(kernels), kernel_(kernel), tensor_(tensor), seed_(SeedOf(step, tensor)) {
    thread_local std::vector<Line> lines;
    const size_t per_array = RoundUpToBlocks(capacity) / FO_BLOCK;
    lines.resize(std::max(lines.size(), kArrays * per_array));
    for (int array = 0; array < kArrays; ++array) {
      const bool is_low_precision = array == kWeightArray
                                        ? tensor.master_format != FO_WHOLE_MASTER
                                        : array < kernel.uses.slots && tensor.slot_formats[array];
      tiles_[array] = is_low_precision ? lines[array * per_array].values : nullptr;
    }
  }

  // `chunk` must touch only the elements [begin, end).
  Partial Run(const FoStep& step, const Chunk& chunk, const Sums& sums, int64_t begin,
              int64_t end) const {
    FoTensor wide = tensor_;
    for (int array = 0; array < kArrays; ++array) {
      if (!tiles_[array]) continue;
      kernels_.widen(tensor_, array, begin, end, tiles_[array]);
      // Where the whole array would begin, if the tile were a part of it.
      const uintptr_t origin = reinterpret_cast<uintptr_t>(tiles_[array]) - begin * sizeof(float);
      (array == kWeightArray ? wide.master : wide.slots[array]) = reinterpret_cast<void*>(origin);
    }
    const Partial partial = kernel_.run(step, wide, chunk, sums);
    for (int array = 0; array < kArrays; ++array) {
      const bool moved =
          array == kWeightArray ? kernel_.uses.moves_weight : kernel_.uses.moves_slots;
      if (tiles_[array] && moved) kernels_.narrow(tensor_, array, begin, end, tiles_[array], seed_);
    }
    return partial;
  }

 private:
  struct alignas(64) Line {
    float values[FO_BLOCK];
  };

  const Kernels& kernels_;
  const Kernel& kernel_;
  const FoTensor& tensor_;
  const uint32_t seed_;
  float* tiles_[kArrays];
};

}  // namespace

Partial RunStaged(const Kernels& kernels, const Kernel& kernel, const FoStep& step,
                  const Chunk& chunk, const Sums& sums) {
  const FoTensor& tensor = step.tensors[chunk.tensor];
  // Then the kernel touches neither the weight nor the slots.
  if (!IsActive(step, chunk.tensor) || IsSkipped(step, sums) || !IsLastMicroStep(step)) {
    return kernel.run(step, tensor, chunk, sums);
  }
  const auto in_halves =
      std::count(tensor.slot_formats, tensor.slot_formats + kernel.uses.slots, FO_HALVES);
  if (IsPlain(tensor) && in_halves == kernel.uses.slots)
    return kernel.run_halves(step, tensor, chunk, sums);
  const Walk walk = kernel.walk_of(step, tensor);
  const bool by_rows = walk != Walk::kElements;
  const Stager stager(kernels, kernel, step, tensor, by_rows ? tensor.row_size : kTileElements);
  const int64_t rows = RowCount(tensor);
  Partial total{};
  for (int64_t item = chunk.begin; item < chunk.end; item += by_rows ? 1 : kTileElements) {
    const Chunk part{chunk.tensor, item,
                     by_rows ? item + 1 : std::min(item + kTileElements, chunk.end)};
    const int64_t first = by_rows ? RowOf(walk, tensor, item, rows) * tensor.row_size : item;
    if (first < 0) continue;
    const Partial partial =
        stager.Run(step, part, sums, first, by_rows ? first + tensor.row_size : part.end);
    total = {total.first + partial.first, total.second + partial.second};
  }
  return total;
}

}  // namespace fusedopt::cpu
