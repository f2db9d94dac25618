// Gradient quantization on the CPU: cuts the tensors into tasks for cpu/codes.h.
#ifndef FUSEDOPT_CPU_QUANTIZATION_H_
#define FUSEDOPT_CPU_QUANTIZATION_H_

#include <algorithm>
#include <vector>

#include "cpu/codes.h"
#include "cpu/parallel.h"
#include "step/compression.h"
#include "step/quantization.h"

namespace fusedopt::cpu {

// FO_QUANTIZE or FO_DEQUANTIZE.
inline void RunCodec(const FoStep& step, const FoThreads* threads) {
  constexpr int64_t kElementsPerTask = 1 << 16;
  struct Task {
    int64_t index, begin, end, first_word, first_value;
  };
  std::vector<Task> tasks;
  const bool quantizes = step.stage == FO_QUANTIZE;
  int64_t first_word = 0, first_value = 0;
  for (int64_t index = 0; index < step.tensor_count; ++index) {
    const FoTensor& tensor = step.tensors[index];
    const Tiles tiles(tensor);
    const int64_t words = tensor.tile_count * tiles.words(), values = PaddedValues(tensor.size);
    if (!quantizes) std::fill_n(step.values + first_value + tensor.size, values - tensor.size, 0);
    if (quantizes && !TakesPart(step, index)) {
      std::fill_n(step.packed + first_word, words, 0);
    } else {
      const int64_t first = quantizes ? tensor.first_tile : 0;
      const int64_t end = quantizes ? first + tensor.tile_count : tiles.count;
      const int64_t per_task = kElementsPerTask / (tiles.height * tiles.width);
      for (int64_t begin = first; begin < end; begin += per_task) {
        tasks.push_back({index, begin, std::min(begin + per_task, end), first_word, first_value});
      }
    }
    first_word += words, first_value += values;
  }
  Codec* const codec = BestCodec();
  ParallelFor(threads, first_value / kElementsPerTask, tasks.size(), [&](int64_t i) {
    const Task& task = tasks[i];
    codec(step, task.index, task.begin, task.end, task.first_word, task.first_value);
  });
}

}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_CPU_QUANTIZATION_H_
