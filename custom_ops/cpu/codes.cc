// Quantizes and dequantizes tiles on the CPU. step/quantization.h has the format.
//
// Plain loops along a row, which the compiler vectorizes. As in kernels.cc, nothing here may leave
// a symbol that another instruction set's copy also defines.
#include "cpu/codes.h"

#include "cpu/pack.h"
#include "step/quantization.h"

namespace fusedopt::cpu {
namespace {

// Calls visit(first column, end, offset, place) for each run of a row's first `width` codes that
// have one place in their words. A column's word is at the column plus the offset.
template <class Visitor>
FO_INLINE void ForEachRun(const Tiles& tiles, int row, int width, Visitor visit) {
  int place = row * tiles.width / tiles.code_words, word = row * tiles.width % tiles.code_words;
  for (int begin = 0; begin < width; ++place, word = 0) {
    const int room = begin + tiles.code_words - word, end = room < width ? room : width;
    visit(begin, end, word - begin, place);
    begin = end;
  }
}

FO_INLINE void LoadRow(const FoTensor& tensor, float factor, int64_t first, int width,
                       float* values) {
  const auto load = [&](int j, int count) FO_LAMBDA {
    Pack sum = Pack::Load(tensor.weight, FO_FLOAT32, first + j, count);
    if (tensor.source == FO_DENSE) {
      sum = sum + Pack::Load(tensor.gradient, tensor.gradient_type, first + j, count) * factor;
    }
    sum.Store(values, FO_FLOAT32, j, Pack::kLanes);
  };
  int j = 0;
  for (; j + Pack::kLanes <= width; j += Pack::kLanes) load(j, Pack::kLanes);
  if (j < width) load(j, width - j);
}

template <class C>
FO_INLINE void QuantizeTile(const FoTensor& tensor, float factor, const Tiles& tiles,
                            const Tile& tile, uint32_t* __restrict words) {
  const int width = tile.width;
  alignas(64) float values[kTileRows][kTileColumns];
  alignas(64) float sums[kTileColumns], partial[kTileColumns];
  for (int j = 0; j < width; ++j) sums[j] = partial[j] = 0;
  int32_t top = 0;
  for (int i = 0; i < tile.height; ++i) {
    float* const row = values[i];
    LoadRow(tensor, factor, tile.first + i * tensor.columns, width, row);
    int32_t largest = scale::kLeast;
    for (int j = 0; j < width; ++j) largest = scale::Larger(largest, scale::Magnitude(row[j]));
    top = scale::Larger(top, scale::Top(largest));
    const float inverse = 1 / BitCast<float>(largest);
    for (int j = 0; j < width; ++j) partial[j] += (row[j] * inverse) * (row[j] * inverse);
    if ((i + 1) % kSummedRows == 0 || i + 1 == tile.height) {
      for (int j = 0; j < width; ++j) sums[j] += partial[j], partial[j] = 0;
    }
  }

  memset(words, 0, tiles.words() * sizeof(uint32_t));
  words[0] = top;
  uint8_t* const bytes = reinterpret_cast<uint8_t*>(words + 1);
  memset(bytes, 255, tiles.width + tiles.height);  // As for zeros.
  alignas(64) float of_column[kTileColumns], inverses[kTileColumns];
  for (int j = 0; j < width; ++j) {
    bytes[j] = scale::ColumnByte(sums[j]);
    of_column[j] = scale::OfColumn(bytes[j]);
    inverses[j] = 1 / of_column[j];
  }

  uint32_t* const codes = words + tiles.header_words;
  for (int i = 0; i < tile.height; ++i) {
    const float* const row = values[i];
    int32_t largest = 0;
    for (int j = 0; j < width; ++j) {
      largest = scale::Larger(largest, scale::Magnitude(row[j] * inverses[j]));
    }
    const uint8_t byte = bytes[tiles.width + i] = scale::RowByte(top, largest);
    const float of_row = C::RowScale(top, byte), inverse = 1 / of_row;
    float* const error_feedback =
        static_cast<float*>(tensor.weight) + tile.first + i * tensor.columns;
    ForEachRun(tiles, i, width, [&](int begin, int end, int offset, int place) FO_LAMBDA {
      for (int j = begin; j < end; ++j) {
        const int32_t code = C::Nearest(row[j] * inverses[j], inverse);
        codes[j + offset] |= C::Placed(code, place);
        error_feedback[j] = row[j] - code * (of_row * of_column[j]);
      }
    });
  }
}

template <class C>
FO_INLINE void DequantizeTile(const FoStep& step, const FoTensor& tensor, float factor,
                              const Tiles& tiles, const Tile& tile, int64_t first_word,
                              float* values) {
  const int width = tile.width;
  alignas(64) float sums[kTileRows][kTileColumns], of_column[kTileColumns];
  for (int i = 0; i < tile.height; ++i) memset(sums[i], 0, width * sizeof(float));
  for (int64_t replica = 0; tile.is_sent && replica < step.replicas; ++replica) {
    const uint32_t* words = step.packed + replica * step.packed_words + first_word;
    const uint8_t* const bytes = reinterpret_cast<const uint8_t*>(words + 1);
    const uint32_t* const codes = words + tiles.header_words;
    for (int j = 0; j < width; ++j) of_column[j] = scale::OfColumn(bytes[j]);
    for (int i = 0; i < tile.height; ++i) {
      const float of_row = C::RowScale(words[0], bytes[tiles.width + i]);
      ForEachRun(tiles, i, width, [&](int begin, int end, int offset, int place) FO_LAMBDA {
        for (int j = begin; j < end; ++j) {
          sums[i][j] += C::CodeIn(codes[j + offset], place) * (of_row * of_column[j]);
        }
      });
    }
  }
  for (int i = 0; i < tile.height; ++i) {
    float* const row = values + tile.first + i * tensor.columns;
    for (int j = 0; j < width; ++j) row[j] = sums[i][j] * factor;
  }
}

}  // namespace

#if defined(FO_AVX512)
void Avx512Codec(
#elif defined(FO_AVX2)
void Avx2Codec(
#else
void BaselineCodec(
#endif
    const FoStep& step, int64_t index, int64_t begin, int64_t end, int64_t first_word,
    int64_t first_value) {
  const FoTensor tensor = step.tensors[index];  // A copy stays in registers.
  const Tiles tiles(tensor);
  const float factor = ErrorFeedbackFactor(step, index);
  VisitCodes(tensor.bits, [&](auto codes) FO_LAMBDA {
    using C = decltype(codes);
    for (int64_t number = begin; number < end; ++number) {
      const Tile tile(tensor, tiles, number);
      const int64_t word = first_word + tile.first_word;
      if (step.stage == FO_QUANTIZE) {
        QuantizeTile<C>(tensor, factor / *step.divisor, tiles, tile, step.packed + word);
      } else {
        DequantizeTile<C>(step, tensor, *step.divisor / factor, tiles, tile, word,
                          step.values + first_value);
      }
    }
  });
}

}  // namespace fusedopt::cpu
