// Gradient quantization: what the backends share of FO_QUANTIZE and FO_DEQUANTIZE.
//
// A matrix is cut into equal tiles, and zeros fill those at its edges. An element is sent as a
// signed code, which stands for that many times its row's scale times its column's. So neither a
// row nor a column is drowned by larger ones beside it.
//
//   top         The tile's largest magnitude.
//   a column's  The norm of the column, once each row is divided by its largest magnitude. That of
//               the column as it is would follow one large row alone.
//   a row's     The largest magnitude in the row, once each column is divided by its scale.
//
// A tile's first word is its top. Then come a byte for each column's scale and one for each row's,
// and from the next whole word the codes, row after row. Of those n words, word k holds the codes
// k, k + n, k + 2n and so on, from its lowest bits up, so that neighbouring lanes or threads take
// neighbouring elements.
#ifndef FUSEDOPT_STEP_QUANTIZATION_H_
#define FUSEDOPT_STEP_QUANTIZATION_H_

#include "step/half.h"

namespace fusedopt {

constexpr int kTileRows = 64, kTileColumns = 256;
// A column's squares are summed over this many rows, and then those sums in their order.
constexpr int kSummedRows = 8;

FO_INLINE int64_t PartsOf(int64_t size, int64_t part) { return (size + part - 1) / part; }

// What a tensor takes of FoStep::values.
FO_INLINE int64_t PaddedValues(int64_t size) { return PartsOf(size, FO_BLOCK) * FO_BLOCK; }

// Numbered row after row. The matrix must not be empty.
struct Tiles {
  Tiles() = default;
  FO_INLINE Tiles(int64_t rows, int64_t columns, int bits)
      : across(PartsOf(columns, kTileColumns)),
        count(PartsOf(rows, kTileRows) * across),
        height(PartsOf(rows, count / across)),
        width(PartsOf(columns, across)),
        header_words(1 + PartsOf(width + height, 4)),
        code_words(PartsOf(height * width * bits, 32)) {}
  FO_INLINE explicit Tiles(const FoTensor& tensor)
      : Tiles(tensor.matrix_rows, tensor.columns, tensor.bits) {}

  FO_INLINE int words() const { return header_words + code_words; }

  int64_t across, count;
  int height, width, header_words, code_words;
};

// The part of a tile that lies in the matrix.
struct Tile {
  FO_INLINE Tile(const FoTensor& tensor, const Tiles& tiles, int64_t number) {
    const int64_t row = number / tiles.across * tiles.height;
    const int64_t column = number % tiles.across * tiles.width;
    const int64_t place = number - tensor.first_tile;
    first = row * tensor.columns + column;
    first_word = place * tiles.words();
    height = tensor.matrix_rows - row < tiles.height ? tensor.matrix_rows - row : tiles.height;
    width = tensor.columns - column < tiles.width ? tensor.columns - column : tiles.width;
    is_sent = place >= 0 && place < tensor.tile_count;
  }

  int64_t first, first_word;  // Among the tensor's elements, and among its words.
  int height, width;
  bool is_sent;
};

FO_INLINE float ErrorFeedbackFactor(const FoStep& step, int64_t index) {
  return step.scales ? step.scales[2 * index] : 1;
}

// Scales are chosen on the bits of magnitudes, which are ordered as their values and about as their
// logarithms, with NaN last. A byte counts eighths of an octave down from a ceiling.
namespace scale {

constexpr int kShift = 20;
constexpr int32_t kInfinity = 0x7F800000, kEight = 0x41000000, kSixtyFour = 0x42800000;
// The least that counts as a row's largest. From 2^-50, no scale or inverse leaves the range.
constexpr int32_t kLeast = (127 - 50) << 23;

FO_INLINE int32_t Magnitude(float value) { return BitCast<int32_t>(value) & 0x7FFFFFFF; }
FO_INLINE int32_t Larger(int32_t a, int32_t b) { return a > b ? a : b; }
FO_INLINE uint8_t Byte(int32_t steps) { return steps < 0 ? 0 : steps > 255 ? 255 : steps; }
FO_INLINE float Below(uint32_t ceiling, uint8_t byte) {
  return BitCast<float>(ceiling - (uint32_t{byte} << kShift));
}

FO_INLINE int32_t Top(int32_t largest) {
  return largest > kInfinity ? kInfinity : (largest + (1 << kShift) - 1) >> kShift << kShift;
}

// Halving the bits takes the root.
FO_INLINE uint8_t ColumnByte(float square_sum) {
  return Byte((kSixtyFour - Magnitude(square_sum)) >> (kShift + 1));
}
FO_INLINE float OfColumn(uint8_t byte) { return Below(kEight, byte); }

FO_INLINE uint8_t RowByte(int32_t top, int32_t largest) { return Byte((top - largest) >> kShift); }

}  // namespace scale

template <int kBits>
struct Codes {
  static constexpr int kPerWord = 32 / kBits;
  static constexpr int32_t kLowest = -(1 << (kBits - 1));

  // The two scales and a code have so few bits that their product is exact.
  static FO_INLINE float RowScale(uint32_t top, uint8_t byte) {
    return scale::Below(top, byte) * (-1.0f / kLowest);
  }

  static FO_INLINE int32_t Nearest(float value, float inverse) {
    constexpr float kOnes = 0x1.8p23f;  // Beside it, the last place is 1.
    const int32_t code = BitCast<uint32_t>(value * inverse + kOnes) - BitCast<uint32_t>(kOnes);
    return code < kLowest ? kLowest : code > ~kLowest ? ~kLowest : code;
  }

  static FO_INLINE uint32_t Placed(int32_t code, int place) {
    return (code & ((1u << kBits) - 1)) << (place * kBits);
  }
  static FO_INLINE int32_t CodeIn(uint32_t word, int place) {
    return static_cast<int32_t>(word << (32 - (place + 1) * kBits)) >> (32 - kBits);
  }
};

// Calls visit(Codes<bits>{}).
template <class Visitor>
FO_INLINE void VisitCodes(int bits, Visitor visit) {
  bits == 2 ? visit(Codes<2>{}) : bits == 4 ? visit(Codes<4>{}) : visit(Codes<8>{});
}

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_QUANTIZATION_H_
