// What the backends share of FO_QUANTIZE and FO_DEQUANTIZE.
//
// A block of 128 elements has a bfloat16 scale, and a signed code for each element. Two blocks make
// a group: one word with their scales, and then the codes of each. Of a block's n words, word j
// holds the elements j, j + n, j + 2n and so on, from its lowest bits up, so that neighbouring
// lanes or threads take neighbouring elements.
#ifndef FUSEDOPT_STEP_QUANTIZATION_H_
#define FUSEDOPT_STEP_QUANTIZATION_H_

#include "step/half.h"

namespace fusedopt {

constexpr int kCodeBlock = FO_CODE_GROUP / 2;

FO_INLINE int64_t GroupsOf(int64_t size) { return (size + FO_CODE_GROUP - 1) / FO_CODE_GROUP; }
FO_INLINE int64_t WordsOfCodes(int64_t size, int bits) {
  return GroupsOf(size) * (1 + FO_CODE_GROUP * bits / 32);
}

// The largest is that of the element of the largest magnitude, or of a NaN.
FO_INLINE uint32_t ExtremeKey(float value) {
  const uint32_t bits = BitCast<uint32_t>(value);
  return bits << 1 | bits >> 31;
}

template <int kBits>
struct Codes {
  static constexpr int kPerWord = 32 / kBits, kWords = kCodeBlock / kPerWord;
  static constexpr int32_t kLowest = -(1 << (kBits - 1));

  // Where a block's scale lies among the tensor's half words, and its codes among the words.
  static FO_INLINE int64_t ScaleAt(int64_t block) {
    return block / 2 * 2 * (1 + 2 * kWords) + block % 2;
  }
  static FO_INLINE int64_t WordsAt(int64_t block) { return block * kWords + block / 2 + 1; }

  // The extreme gets the lowest code, whatever its sign. So all codes are used, and 0 is exact.
  static FO_INLINE uint16_t ScaleFor(uint32_t key) {
    return NarrowBfloat16(BitCast<float>(key >> 1 | key << 31) * (1.0f / kLowest));
  }
  static FO_INLINE float Inverse(float scale) { return scale == 0 ? 0 : 1 / scale; }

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
