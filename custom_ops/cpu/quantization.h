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
  constexpr int64_t kBlocksPerTask = 512;
  struct Task {
    const FoTensor* tensor;
    int64_t begin, end, first_word, first_value;
  };
  std::vector<Task> tasks;
  int64_t first_word = 0, first_value = 0;
  for (int64_t index = 0; index < step.tensor_count; ++index) {
    const FoTensor& tensor = step.tensors[index];
    const int64_t blocks = 2 * GroupsOf(tensor.size),
                  words = WordsOfCodes(tensor.size, tensor.bits);
    if (step.stage == FO_QUANTIZE && !TakesPart(step, index)) {
      std::fill_n(step.packed + first_word, words, 0);
    } else {
      for (int64_t begin = 0; begin < blocks; begin += kBlocksPerTask) {
        const int64_t end = std::min(begin + kBlocksPerTask, blocks);
        tasks.push_back({&tensor, begin, end, first_word, first_value});
      }
    }
    first_word += words, first_value += blocks * kCodeBlock;
  }
  Codec* const codec = BestCodec();
  ParallelFor(threads, first_value / (kBlocksPerTask * kCodeBlock), tasks.size(), [&](int64_t i) {
    const Task& task = tasks[i];
    codec(step, *task.tensor, task.begin, task.end, task.first_word, task.first_value);
  });
}

}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_CPU_QUANTIZATION_H_
