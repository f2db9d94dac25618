// FO_QUANTIZE and FO_DEQUANTIZE on a GPU. A block takes one tile.
#ifndef FUSEDOPT_CUDA_QUANTIZATION_H_
#define FUSEDOPT_CUDA_QUANTIZATION_H_

#include <cuda_runtime.h>

#include "cuda/kernels.h"
#include "cuda/stream.h"
#include "step/compression.h"
#include "step/quantization.h"

namespace fusedopt::cuda {

struct CodeJob {
  FoTensor tensor;
  Tiles tiles;
  int64_t index, first_word, first_value;
};
using CodeBatch = BatchOf<CodeJob>;
static_assert(sizeof(FoStep) + sizeof(CodeBatch) <= kMaxArgumentBytes);
static_assert(kWarps * kSummedRows == kTileRows && kThreads == kTileColumns);

__device__ __forceinline__ int32_t LargestInWarp(int32_t magnitude) {
  FO_UNROLL for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
    magnitude = scale::Larger(magnitude, __shfl_xor_sync(~0u, magnitude, lanes));
  }
  return magnitude;
}

// Each warp keeps its rows in registers, so that the tile is read once.
template <class C>
__device__ __forceinline__ void QuantizeTile(const FoStep& step, const CodeJob& job,
                                             const Tile& tile) {
  constexpr int kPerLane = kTileColumns / kWarpSize;
  __shared__ float partials[kWarps][kTileColumns];
  __shared__ int32_t tops[kWarps];
  __shared__ uint32_t scale_words[(kTileColumns + kTileRows) / 4];
  __shared__ int8_t codes[kTileRows * kTileColumns];
  uint8_t* const bytes = reinterpret_cast<uint8_t*>(scale_words);

  const FoTensor& tensor = job.tensor;
  const Tiles& tiles = job.tiles;
  const int thread = threadIdx.x, warp = thread / kWarpSize, lane = thread % kWarpSize;
  uint32_t* const words = step.packed + job.first_word + tile.first_word;
  if (!TakesPart(step, job.index)) {
    for (int word = thread; word < tiles.words(); word += kThreads) words[word] = 0;
    return;
  }

  float* const error_feedback = static_cast<float*>(tensor.weight);
  float values[kSummedRows][kPerLane] = {};
  const auto for_each_element = [&](auto visit) FO_LAMBDA {
    FO_UNROLL for (int i = 0; i < kSummedRows; ++i) {
      const int row = warp * kSummedRows + i;
      const int64_t first = tile.first + row * tensor.columns + lane;
      const int left = row < tile.height ? tile.width - lane : 0;
      FO_UNROLL for (int k = 0; k < kPerLane; ++k) {
        if (k * kWarpSize < left) visit(values[i][k], first + k * kWarpSize);
      }
    }
  };
  for_each_element([&](float& value, int64_t at) FO_LAMBDA { value = error_feedback[at]; });
  const float factor = ErrorFeedbackFactor(step, job.index) / *step.divisor;
  const auto add_gradient = [&](int type) FO_LAMBDA {
    if (tensor.source != FO_DENSE || tensor.gradient_type != type) return;
    for_each_element([&](float& value, int64_t at)
                         FO_LAMBDA { value += LoadScalar(tensor.gradient, type, at) * factor; });
  };
  add_gradient(FO_FLOAT32), add_gradient(FO_FLOAT16), add_gradient(FO_BFLOAT16);

  float sums[kPerLane] = {};
  int32_t top = 0;
  FO_UNROLL for (int i = 0; i < kSummedRows; ++i) {
    int32_t largest = scale::kLeast;
    FO_UNROLL for (int k = 0; k < kPerLane; ++k) {
      largest = scale::Larger(largest, scale::Magnitude(values[i][k]));
    }
    largest = LargestInWarp(largest);
    top = scale::Larger(top, largest);
    const float inverse = 1 / BitCast<float>(largest);
    FO_UNROLL for (int k = 0; k < kPerLane; ++k) {
      sums[k] += (values[i][k] * inverse) * (values[i][k] * inverse);
    }
  }
  FO_UNROLL for (int k = 0; k < kPerLane; ++k) partials[warp][k * kWarpSize + lane] = sums[k];
  if (lane == 0) tops[warp] = top;
  if (thread == 0) scale_words[tiles.header_words - 2] = 0;  // It may have bytes to spare.
  __syncthreads();

  float sum = 0;
  FO_UNROLL for (int other = 0; other < kWarps; ++other) {
    sum += partials[other][thread];
    top = scale::Larger(top, tops[other]);
  }
  top = scale::Top(top);
  if (thread < tiles.width) bytes[thread] = thread < tile.width ? scale::ColumnByte(sum) : 255;
  __syncthreads();

  float of_column[kPerLane], inverses[kPerLane];
  FO_UNROLL for (int k = 0; k < kPerLane; ++k) {
    const int column = k * kWarpSize + lane;
    of_column[k] = scale::OfColumn(column < tiles.width ? bytes[column] : 0);
    inverses[k] = 1 / of_column[k];
  }
  FO_UNROLL for (int i = 0; i < kSummedRows; ++i) {
    const int row = warp * kSummedRows + i;
    int32_t largest = 0;
    FO_UNROLL for (int k = 0; k < kPerLane; ++k) {
      largest = scale::Larger(largest, scale::Magnitude(values[i][k] * inverses[k]));
    }
    const uint8_t byte = scale::RowByte(top, LargestInWarp(largest));
    if (lane == 0 && row < tiles.height) bytes[tiles.width + row] = byte;
    const float of_row = C::RowScale(top, byte), inverse = 1 / of_row;
    const int left = row < tiles.height ? tiles.width - lane : 0;
    FO_UNROLL for (int k = 0; k < kPerLane; ++k) {
      const int32_t code = C::Nearest(values[i][k] * inverses[k], inverse);
      values[i][k] -= code * (of_row * of_column[k]);
      if (k * kWarpSize < left) codes[row * tiles.width + k * kWarpSize + lane] = code;
    }
  }
  for_each_element([&](float& value, int64_t at) FO_LAMBDA { error_feedback[at] = value; });
  __syncthreads();

  if (thread < tiles.header_words) words[thread] = thread == 0 ? top : scale_words[thread - 1];
  for (int word = thread; word < tiles.code_words; word += kThreads) {
    uint32_t placed = 0;
    FO_UNROLL for (int place = 0; place < C::kPerWord; ++place) {
      const int at = word + place * tiles.code_words;
      if (at < tiles.height * tiles.width) placed |= C::Placed(codes[at], place);
    }
    words[tiles.header_words + word] = placed;
  }
}

// A thread takes one word of codes at a time.
template <class C>
__device__ __forceinline__ void DequantizeTile(const FoStep& step, const CodeJob& job,
                                               const Tile& tile) {
  const Tiles& tiles = job.tiles;
  float* const values = step.values + job.first_value + tile.first;
  const float factor = *step.divisor / ErrorFeedbackFactor(step, job.index);
  const int64_t replicas = tile.is_sent ? step.replicas : 0;
  const int down = tiles.code_words / tiles.width, right = tiles.code_words % tiles.width;
  for (int word = threadIdx.x; word < tiles.code_words; word += kThreads) {
    const int first_row = word / tiles.width, first_column = word % tiles.width;
    const auto for_each_code = [&](auto visit) FO_LAMBDA {
      int row = first_row, column = first_column;
      FO_UNROLL for (int place = 0; place < C::kPerWord; ++place) {
        if (row < tile.height && column < tile.width) visit(place, row, column);
        row += down, column += right;
        if (column >= tiles.width) ++row, column -= tiles.width;
      }
    };
    float sums[C::kPerWord] = {};
    for (int64_t replica = 0; replica < replicas; ++replica) {
      const uint32_t* const words =
          step.packed + replica * step.packed_words + job.first_word + tile.first_word;
      const uint8_t* const bytes = reinterpret_cast<const uint8_t*>(words + 1);
      const uint32_t top = words[0], codes = words[tiles.header_words + word];
      for_each_code([&](int place, int row, int column) FO_LAMBDA {
        const float of_row = C::RowScale(top, bytes[tiles.width + row]);
        sums[place] += C::CodeIn(codes, place) * (of_row * scale::OfColumn(bytes[column]));
      });
    }
    for_each_code([&](int place, int row, int column) FO_LAMBDA {
      values[row * job.tensor.columns + column] = sums[place] * factor;
    });
  }
}

template <int kBits, bool kQuantizes>
__global__ void __launch_bounds__(kThreads, 1)
    RunCodes(const __grid_constant__ FoStep step, const __grid_constant__ CodeBatch batch) {
  const int position = JobOfBlock(batch);
  const CodeJob& job = batch.jobs[position];
  const int64_t block = blockIdx.x - batch.first_block[position];
  if constexpr (kQuantizes) {
    QuantizeTile<Codes<kBits>>(step, job, {job.tensor, job.tiles, job.tensor.first_tile + block});
  } else {
    DequantizeTile<Codes<kBits>>(step, job, {job.tensor, job.tiles, block});
    const int64_t padding = job.tensor.size + threadIdx.x;
    if (block == 0 && padding < PaddedValues(job.tensor.size)) {
      step.values[job.first_value + padding] = 0;
    }
  }
}

template <int kBits>
void LaunchCodes(const FoStep& step, Stream& stream) {
  const bool quantizes = step.stage == FO_QUANTIZE;
  const auto kernel = quantizes ? RunCodes<kBits, true> : RunCodes<kBits, false>;
  const auto launch = [&](const CodeBatch& batch, unsigned blocks) {
    stream.Launch(kernel, blocks, kThreads, step, batch);
  };
  BatchFiller<CodeJob, decltype(launch)> filler(launch);
  int64_t first_word = 0, first_value = 0;
  for (int64_t index = 0; index < step.tensor_count; ++index) {
    const FoTensor& tensor = step.tensors[index];
    const Tiles tiles(tensor);
    const int64_t blocks = quantizes ? tensor.tile_count : tiles.count;
    if (tensor.bits == kBits && blocks > 0) {
      filler.Add({tensor, tiles, index, first_word, first_value}, blocks);
    }
    first_word += tensor.tile_count * tiles.words(), first_value += PaddedValues(tensor.size);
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
