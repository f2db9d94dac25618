// The CPU's pack (see step/walk.h), for the instruction set that this file is compiled for.
//
// It is one cache line of floats whatever the width of a register, and no multiply is fused with
// an add, so every instruction set gives the same bits.
#ifndef FUSEDOPT_CPU_PACK_H_
#define FUSEDOPT_CPU_PACK_H_

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "step/formats.h"
#include "step/half.h"

namespace fusedopt {
namespace {  // Each instruction set has its own.

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kWidth)));
typedef uint32_t Words __attribute__((vector_size(4 * kWidth)));
typedef int32_t Integers __attribute__((vector_size(4 * kWidth)));
typedef uint16_t Halves __attribute__((vector_size(2 * kWidth)));
typedef uint8_t Bytes __attribute__((vector_size(kWidth)));
typedef double Doubles __attribute__((vector_size(4 * kWidth)));

}  // namespace

template <>
struct FloatsOf<Words> {
  using Type = Floats;
};

namespace {

template <class Vector>
FO_INLINE Vector LoadVector(const void* data) {
  Vector vector;
  memcpy(&vector, data, sizeof(vector));
  return vector;
}

FO_INLINE Floats Broadcast(float value) { return value - Floats{}; }

FO_INLINE Floats SquareRoot(Floats x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < kWidth; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// The lower or the upper half of the lanes.
template <int kHalf>
FO_INLINE Doubles ToDoubles(Floats x) {
#if defined(__AVX512F__)
  return _mm512_cvtps_pd((__m256)_mm512_extractf64x4_pd((__m512d)x, kHalf));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm256_extractf128_ps(x, kHalf));
#else
  return Doubles{x[2 * kHalf], x[2 * kHalf + 1]};
#endif
}

#if !defined(__AVX2__)
// Float16 in software. Inlined at every load and store, it would be most of the time to compile.
__attribute__((noinline, const)) inline Floats WidenEach(Halves bits) {
  return Floats{WidenFloat16(bits[0]), WidenFloat16(bits[1]), WidenFloat16(bits[2]),
                WidenFloat16(bits[3])};
}

__attribute__((noinline, const)) inline Halves NarrowEach(Floats x) {
  return Halves{NarrowFloat16(x[0]), NarrowFloat16(x[1]), NarrowFloat16(x[2]), NarrowFloat16(x[3])};
}
#endif

FO_INLINE Floats Widen(Halves bits, int type) {
  const bool brain = type == FO_BFLOAT16;
#if defined(__AVX512F__)
  if (brain) return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)bits) << 16);
  return _mm512_cvtph_ps((__m256i)bits);
#elif defined(__AVX2__)
  if (brain) return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
  return _mm256_cvtph_ps((__m128i)bits);
#else
  if (brain) return (Floats)(__builtin_convertvector(bits, Words) << 16);
  return WidenEach(bits);
#endif
}

FO_INLINE Halves Narrow(Floats x, int type) {
  if (type == FO_BFLOAT16) {
    const Words rounded = ((Words)x + 0x7fff + (((Words)x >> 16) & 1)) >> 16;
    return __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Halves);
  }
#if defined(__AVX512F__)
  return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  return NarrowEach(x);
#endif
}

// GCC converts between vectors of different widths lane by lane.
FO_INLINE Words Extend(const uint8_t* data) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu8_epi32(LoadVector<__m128i>(data));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(data));
#else
  return __builtin_convertvector(LoadVector<Bytes>(data), Words);
#endif
}

FO_INLINE Words Extend(const uint16_t* data) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32(LoadVector<__m256i>(data));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(LoadVector<__m128i>(data));
#else
  return __builtin_convertvector(LoadVector<Halves>(data), Words);
#endif
}

// These two take words that fit.
FO_INLINE void Truncate(Words words, uint16_t* data) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                                          _mm256_extracti128_si256((__m256i)words, 1));
#else
  const Halves halves = __builtin_convertvector(words, Halves);
#endif
  memcpy(data, &halves, sizeof(halves));
}

FO_INLINE void Truncate(Words words, uint8_t* data) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)words);
#elif defined(__AVX2__)
  uint16_t halves[kWidth];
  Truncate(words, halves);
  const __m128i bytes = _mm_packus_epi16(LoadVector<__m128i>(halves), __m128i{});
#else
  const Bytes bytes = __builtin_convertvector(words, Bytes);
#endif
  memcpy(data, &bytes, kWidth);
}

FO_INLINE Floats LargestLane(Floats x) {
#if defined(__AVX512F__)
  x = Larger(x, _mm512_shuffle_f32x4(x, x, 0x4e));
  x = Larger(x, _mm512_shuffle_f32x4(x, x, 0xb1));
  x = Larger(x, _mm512_permute_ps(x, 0x4e));
  return Larger(x, _mm512_permute_ps(x, 0xb1));
#elif defined(__AVX2__)
  x = Larger(x, _mm256_permute2f128_ps(x, x, 1));
  x = Larger(x, _mm256_permute_ps(x, 0x4e));
  return Larger(x, _mm256_permute_ps(x, 0xb1));
#else
  x = Larger(x, Floats{x[2], x[3], x[0], x[1]});
  return Larger(x, Floats{x[1], x[0], x[3], x[2]});
#endif
}

struct Pack {
  static constexpr int kLanes = 16, kParts = kLanes / kWidth, kTeam = 1;

  Pack() = default;
  FO_INLINE Pack(float value) {
    FO_UNROLL for (int i = 0; i < kParts; ++i) parts[i] = Broadcast(value);
  }

  template <class PartAt>
  static FO_INLINE Pack FromParts(PartAt part_at) {
    Pack pack;
    FO_UNROLL for (int i = 0; i < kParts; ++i) pack.parts[i] = part_at(i);
    return pack;
  }

  template <class LaneAt>
  static FO_INLINE Pack FromLanes(LaneAt lane_at) {
    float lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane_at(lane);
    return Load(lanes, FO_FLOAT32, 0, kLanes);
  }

  static FO_INLINE Pack Load(const void* data, int type, int64_t offset, int count) {
    const int size = type == FO_FLOAT32 ? 4 : 2;
    const char* from = static_cast<const char*>(data) + offset * size;
    char padded[4 * kLanes];
    if (count < kLanes) {
      memset(padded, 0, sizeof(padded));
      from = static_cast<const char*>(memcpy(padded, from, count * size));
    }
    if (type == FO_FLOAT32) {
      return FromParts([&](int i) FO_LAMBDA { return LoadVector<Floats>(from + 4 * kWidth * i); });
    }
    return FromParts(
        [&](int i) FO_LAMBDA { return Widen(LoadVector<Halves>(from + 2 * kWidth * i), type); });
  }

  FO_INLINE void Store(void* data, int type, int64_t offset, int count) const {
    const int size = type == FO_FLOAT32 ? 4 : 2;
    char* target = static_cast<char*>(data) + offset * size;
    char padded[4 * kLanes];
    char* to = count < kLanes ? padded : target;
    FO_UNROLL for (int i = 0; i < kParts; ++i) {
      const Floats part = parts[i];
      if (type == FO_FLOAT32) {
        memcpy(to + sizeof(part) * i, &part, sizeof(part));
      } else {
        const Halves bits = Narrow(part, type);
        memcpy(to + sizeof(bits) * i, &bits, sizeof(bits));
      }
    }
    if (count < kLanes) memcpy(target, padded, count * size);
  }

  FO_INLINE Pack RoundedTo(int type) const {
    return FromParts([&](int i) FO_LAMBDA { return Widen(Narrow(parts[i], type), type); });
  }

  template <class Unsigned>
  static FO_INLINE Pack LoadBits(const Unsigned* data, int count) {
    Unsigned padded[kLanes];
    if (count < kLanes) {
      memset(padded, 0, sizeof(padded));
      data = static_cast<const Unsigned*>(memcpy(padded, data, count * sizeof(Unsigned)));
    }
    return FromParts([&](int i) FO_LAMBDA { return (Floats)Extend(data + kWidth * i); });
  }

  template <class Unsigned>
  FO_INLINE void StoreBits(Unsigned* data, int count) const {
    Unsigned padded[kLanes];
    Unsigned* to = count < kLanes ? padded : data;
    FO_UNROLL for (int i = 0; i < kParts; ++i) Truncate((Words)parts[i], to + kWidth * i);
    if (count < kLanes) memcpy(data, padded, count * sizeof(Unsigned));
  }

  static FO_INLINE Pack LaneNumbers() {
    static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return FromParts([&](int i) FO_LAMBDA { return LoadVector<Floats>(kNumbers + kWidth * i); });
  }

  template <class Function, class... Packs>
  static FO_INLINE Pack MapBits(Function function, Packs... packs) {
    return FromParts([&](int i) FO_LAMBDA { return (Floats)function((Words)packs.parts[i]...); });
  }

  FO_INLINE Pack LargestInBlock() const {
    static_assert(kLanes == FO_BLOCK);
    Floats largest = parts[0];
    FO_UNROLL for (int i = 1; i < kParts; ++i) largest = Larger(largest, parts[i]);
    largest = LargestLane(largest);
    return FromParts([&](int) FO_LAMBDA { return largest; });
  }

  FO_INLINE uint32_t FirstBits() const { return ((Words)parts[0])[0]; }

  static FO_INLINE double SumOverTeam(double own) { return own; }

  // Lane i adds into sum i % 8, at every register width.
  class SquareSum {
   public:
    FO_INLINE void Add(Pack pack, int count) {
      if (count < kLanes) {
        float lanes[kLanes];
        pack.Store(lanes, FO_FLOAT32, 0, kLanes);
        pack = Load(lanes, FO_FLOAT32, 0, count);
      }
      Doubles squares[2 * kParts];
      FO_UNROLL for (int i = 0; i < kParts; ++i) {
        const Doubles low = ToDoubles<0>(pack.parts[i]), high = ToDoubles<1>(pack.parts[i]);
        squares[2 * i] = low * low;
        squares[2 * i + 1] = high * high;
      }
      FO_UNROLL for (int i = 0; i < kParts; ++i) sums_[i] += squares[i] + squares[kParts + i];
    }

    FO_INLINE double Total() const {
      double total = 0;
      FO_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
        total += sums_[i / (kWidth / 2)][i % (kWidth / 2)];
      }
      return total;
    }

   private:
    Doubles sums_[kParts] = {};
  };

  Floats parts[kParts];
};

#define FO_PACK_OPERATOR(op)                                                           \
  FO_INLINE Pack operator op(Pack a, Pack b) {                                         \
    return Pack::FromParts([&](int i) FO_LAMBDA { return a.parts[i] op b.parts[i]; }); \
  }
FO_PACK_OPERATOR(+)
FO_PACK_OPERATOR(-)
FO_PACK_OPERATOR(*)
FO_PACK_OPERATOR(/)
#undef FO_PACK_OPERATOR

FO_INLINE Pack Sqrt(Pack x) {
  return Pack::FromParts([&](int i) FO_LAMBDA { return SquareRoot(x.parts[i]); });
}

// A NaN in `b` is kept.
FO_INLINE Pack Max(Pack a, Pack b) {
  return Pack::FromParts(
      [&](int i) FO_LAMBDA { return a.parts[i] > b.parts[i] ? a.parts[i] : b.parts[i]; });
}

// Zero and NaN give themselves.
FO_INLINE Pack Sign(Pack x) {
  return Pack::FromParts([&](int i) FO_LAMBDA {
    const Floats part = x.parts[i];
    return part > 0 ? Broadcast(1) : part < 0 ? Broadcast(-1) : part;
  });
}

FO_INLINE Pack Clamp(Pack x, float limit) {
  return Pack::FromParts([&](int i) FO_LAMBDA {
    const Floats high = Broadcast(limit), low = Broadcast(-limit);
    const Floats capped = high < x.parts[i] ? high : x.parts[i];
    return low > capped ? low : capped;
  });
}

FO_INLINE Pack Mantissa(Pack x) {
  return Pack::FromParts(
      [&](int i) FO_LAMBDA { return (Floats)(((Words)x.parts[i] & 0x007fffff) | 0x3f800000); });
}

FO_INLINE Pack Exponent(Pack x) {
  return Pack::FromParts([&](int i) FO_LAMBDA {
    return __builtin_convertvector((Integers)((Words)x.parts[i] >> 23) - 127, Floats);
  });
}

FO_INLINE Pack PowerOfTwo(Pack n) {
  return Pack::FromParts(
      [&](int i) FO_LAMBDA { return (Floats)((Words)(n.parts[i] + (0x1p23f + 127)) << 23); });
}

FO_INLINE Pack IfEqual(Pack a, Pack b, Pack then, Pack otherwise) {
  return Pack::FromParts([&](int i) FO_LAMBDA {
    return a.parts[i] == b.parts[i] ? then.parts[i] : otherwise.parts[i];
  });
}

}  // namespace
}  // namespace fusedopt

#endif  // FUSEDOPT_CPU_PACK_H_
