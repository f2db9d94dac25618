// FO_QUANTIZE and FO_DEQUANTIZE on a GPU. A thread takes one word of codes at a time.
#ifndef FUSEDOPT_CUDA_QUANTIZATION_H_
#define FUSEDOPT_CUDA_QUANTIZATION_H_

#include <cuda_runtime.h>

#include "cuda/kernels.h"
#include "cuda/stream.h"
#include "step/compression.h"
#include "step/quantization.h"

namespace fusedopt::cuda {

// Its items are blocks of codes.
struct CodeJob : Job {
  int64_t first_word, first_value;
};
using CodeBatch = BatchOf<CodeJob>;
static_assert(sizeof(FoStep) + sizeof(CodeBatch) <= kMaxArgumentBytes);

// All threads of a warp call it, also those past the last block.
template <class C>
__device__ __forceinline__ void QuantizeWord(const FoStep& step, const CodeJob& job, int64_t block,
                                             int word, bool exists) {
  const FoTensor& tensor = job.tensor;
  float* const residual = static_cast<float*>(tensor.weight);
  const int64_t first = block * kCodeBlock + word;
  const int64_t end = exists && TakesPart(step, job.index) ? tensor.size : 0;
  const float factor = 1 / *step.divisor;
  float values[C::kPerWord];
  uint32_t extreme = 0;
  FO_UNROLL for (int place = 0; place < C::kPerWord; ++place) {
    const int64_t element = first + place * C::kWords;
    values[place] = element < end ? residual[element] : 0;
    if (element < end && tensor.source == FO_DENSE) {
      values[place] += LoadScalar(tensor.gradient, tensor.gradient_type, element) * factor;
    }
    const uint32_t key = ExtremeKey(values[place]);
    extreme = key > extreme ? key : extreme;
  }
  FO_UNROLL for (int lanes = C::kWords / 2; lanes > 0; lanes /= 2) {
    const uint32_t key = __shfl_xor_sync(~0u, extreme, lanes);
    extreme = key > extreme ? key : extreme;
  }
  const uint16_t stored = end > 0 ? C::ScaleFor(extreme) : 0;
  const float scale = WidenBfloat16(stored), inverse = C::Inverse(scale);
  uint32_t codes = 0;
  FO_UNROLL for (int place = 0; place < C::kPerWord; ++place) {
    const int64_t element = first + place * C::kWords;
    const int32_t code = C::Nearest(values[place], inverse);
    codes |= C::Placed(code, place);
    if (element < end) residual[element] = values[place] - code * scale;
  }
  if (!exists) return;
  uint32_t* const words = step.packed + job.first_word;
  words[C::WordsAt(block) + word] = codes;
  if (word == 0) reinterpret_cast<uint16_t*>(words)[C::ScaleAt(block)] = stored;
}

template <class C>
__device__ __forceinline__ void DequantizeWord(const FoStep& step, const CodeJob& job,
                                               int64_t block, int word) {
  const uint32_t* words = step.packed + job.first_word;
  float sums[C::kPerWord] = {};
  for (int64_t replica = 0; replica < step.replicas; ++replica, words += step.packed_words) {
    const float scale = WidenBfloat16(reinterpret_cast<const uint16_t*>(words)[C::ScaleAt(block)]);
    const uint32_t codes = words[C::WordsAt(block) + word];
    FO_UNROLL for (int place = 0; place < C::kPerWord; ++place) {
      sums[place] += C::CodeIn(codes, place) * scale;
    }
  }
  float* const values = step.values + job.first_value + block * kCodeBlock + word;
  const float factor = *step.divisor;
  FO_UNROLL for (int place = 0; place < C::kPerWord; ++place) {
    values[place * C::kWords] = sums[place] * factor;
  }
}

template <int kBits, bool kQuantizes>
__global__ void __launch_bounds__(kThreads, 1)
    RunCodes(const __grid_constant__ FoStep step, const __grid_constant__ CodeBatch batch) {
  using C = Codes<kBits>;
  const int position = JobOfBlock(batch);
  const CodeJob& job = batch.jobs[position];
  const int64_t begin = int64_t{blockIdx.x - batch.first_block[position]} * job.items_per_chunk;
  const int64_t blocks = 2 * GroupsOf(job.tensor.size);
  const int64_t end = begin + job.items_per_chunk < blocks ? begin + job.items_per_chunk : blocks;
  for (int64_t first = begin; first < end; first += kThreads / C::kWords) {
    const int64_t block = first + threadIdx.x / C::kWords;
    if constexpr (kQuantizes) {
      QuantizeWord<C>(step, job, block, threadIdx.x % C::kWords, block < end);
    } else if (block < end) {
      DequantizeWord<C>(step, job, block, threadIdx.x % C::kWords);
    }
  }
}

template <int kBits>
void LaunchCodes(const FoStep& step, Stream& stream) {
  const auto kernel = step.stage == FO_QUANTIZE ? RunCodes<kBits, true> : RunCodes<kBits, false>;
  const auto launch = [&](const CodeBatch& batch, unsigned blocks) {
    stream.Launch(kernel, blocks, kThreads, step, batch);
  };
  BatchFiller<CodeJob, decltype(launch)> filler(launch);
  int64_t first_word = 0, first_value = 0;
  for (uint32_t index = 0; index < step.tensor_count; ++index) {
    const FoTensor& tensor = step.tensors[index];
    const int64_t blocks = 2 * GroupsOf(tensor.size);
    if (tensor.bits == kBits && blocks > 0) {
      const uint32_t per_chunk = ItemsPerChunk({blocks, kCodeBlock});
      filler.Add({{tensor, per_chunk, 0, index, 0}, first_word, first_value},
                 DivideUp(blocks, per_chunk));
    }
    first_word += WordsOfCodes(tensor.size, tensor.bits), first_value += blocks * kCodeBlock;
  }
  filler.Flush();
}

inline void RunCodec(const FoStep& step, Stream& stream) {
  LaunchCodes<2>(step, stream);
  LaunchCodes<4>(step, stream);
  LaunchCodes<8>(step, stream);
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_CUDA_QUANTIZATION_H_
