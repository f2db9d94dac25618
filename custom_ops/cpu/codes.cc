// Loops of a fixed length, which the compiler vectorizes. As in kernels.cc, nothing here may leave
// a symbol that another instruction set's copy also defines.
#include "cpu/codes.h"

#include "cpu/pack.h"
#include "step/quantization.h"

namespace fusedopt::cpu {
namespace {

template <class C>
FO_INLINE void QuantizeBlock(const FoTensor& tensor, float factor, int64_t block, uint32_t* words) {
  const int64_t first = block * kCodeBlock, left = tensor.size - first;
  const auto for_each_pack = [&](auto visit) FO_LAMBDA {
    for (int i = 0; i < kCodeBlock && i < left; i += Pack::kLanes) {
      visit(i, left - i < Pack::kLanes ? left - i : Pack::kLanes);
    }
  };
  alignas(64) float values[kCodeBlock];
  if (left < kCodeBlock) memset(values, 0, sizeof(values));
  for_each_pack([&](int i, int count) FO_LAMBDA {
    Pack sum = Pack::Load(tensor.weight, FO_FLOAT32, first + i, count);
    if (tensor.source == FO_DENSE) {
      sum = sum + Pack::Load(tensor.gradient, tensor.gradient_type, first + i, count) * factor;
    }
    sum.Store(values, FO_FLOAT32, i, count);
  });

  uint32_t extreme = 0;
  for (const float value : values) {
    const uint32_t key = ExtremeKey(value);
    extreme = key > extreme ? key : extreme;
  }
  const uint16_t stored = C::ScaleFor(extreme);
  const float scale = WidenBfloat16(stored), inverse = C::Inverse(scale);
  uint32_t codes[C::kWords] = {};
  FO_UNROLL for (int place = 0; place < C::kPerWord; ++place) {
    _Pragma("GCC unroll 1") for (int j = 0; j < C::kWords; ++j) {
      float& value = values[place * C::kWords + j];
      const int32_t code = C::Nearest(value, inverse);
      codes[j] |= C::Placed(code, place);
      value -= code * scale;
    }
  }
  memcpy(reinterpret_cast<char*>(words) + 2 * C::ScaleAt(block), &stored, sizeof(stored));
  memcpy(words + C::WordsAt(block), codes, sizeof(codes));
  for_each_pack([&](int i, int count) FO_LAMBDA {
    Pack::Load(values, FO_FLOAT32, i, count).Store(tensor.weight, FO_FLOAT32, first + i, count);
  });
}

template <class C>
FO_INLINE void DequantizeBlock(const FoStep& step, int64_t block, const uint32_t* words,
                               float* values) {
  alignas(64) float sums[kCodeBlock] = {};
  for (int64_t replica = 0; replica < step.replicas; ++replica, words += step.packed_words) {
    uint16_t stored;
    memcpy(&stored, reinterpret_cast<const char*>(words) + 2 * C::ScaleAt(block), sizeof(stored));
    const float scale = WidenBfloat16(stored);
    const uint32_t* codes = words + C::WordsAt(block);
    FO_UNROLL for (int place = 0; place < C::kPerWord; ++place) {
      _Pragma("GCC unroll 1") for (int j = 0; j < C::kWords; ++j) {
        sums[place * C::kWords + j] += C::CodeIn(codes[j], place) * scale;
      }
    }
  }
  const float factor = *step.divisor;
  for (int i = 0; i < kCodeBlock; ++i) values[block * kCodeBlock + i] = sums[i] * factor;
}

}  // namespace

#if defined(FO_AVX512)
void Avx512Codec(
#elif defined(FO_AVX2)
void Avx2Codec(
#else
void BaselineCodec(
#endif
    const FoStep& step, const FoTensor& given, int64_t begin, int64_t end, int64_t first_word,
    int64_t first_value) {
  const FoTensor tensor = given;  // A copy stays in registers.
  uint32_t* const words = step.packed + first_word;
  const float factor = 1 / *step.divisor;
  VisitCodes(tensor.bits, [&](auto codes) FO_LAMBDA {
    for (int64_t block = begin; block < end; ++block) {
      if (step.stage == FO_QUANTIZE) {
        QuantizeBlock<decltype(codes)>(tensor, factor, block, words);
      } else {
        DequantizeBlock<decltype(codes)>(step, block, words, step.values + first_value);
      }
    }
  });
}

}  // namespace fusedopt::cpu
