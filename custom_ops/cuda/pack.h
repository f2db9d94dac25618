// The GPU's pack (see step/walk.h): four floats, which one thread moves in one access.
#ifndef FUSEDOPT_CUDA_PACK_H_
#define FUSEDOPT_CUDA_PACK_H_

#include <cuda_runtime.h>
#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include <type_traits>

#include "rules/power.h"
#include "step/half.h"
#include "step/storage.h"

namespace fusedopt::cuda {

constexpr int kLanes = 4, kWarpSize = 32;

// Every GPU converts float16 in one instruction.
FO_INLINE float WidenHalf(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  return WidenFloat16(bits);
#endif
}

FO_INLINE uint16_t NarrowHalf(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  return NarrowFloat16(value);
#endif
}

template <class Vector>
FO_INLINE bool IsAlignedFor(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Vector) == 0;
}

// With kWhole the caller vouches for whole and aligned packs. Without, each access tests its own: a
// tail, a view into a larger buffer, or a row of odd length is moved element by element.
template <bool kWhole, int kRound = 1>
struct Pack {
  static constexpr int kLanes = cuda::kLanes, kTeam = kWarpSize;

  Pack() = default;
  FO_INLINE Pack(float value) : lanes{value, value, value, value} {}

  template <class LaneAt>
  static FO_INLINE Pack FromLanes(LaneAt lane_at) {
    Pack pack;
    FO_UNROLL for (int i = 0; i < kLanes; ++i) pack.lanes[i] = lane_at(i);
    return pack;
  }

  static FO_INLINE Pack Load(const void* data, int type, int64_t offset, int count) {
    Pack pack;
    if (type == FO_FLOAT32) {
      Read<float4>(static_cast<const float*>(data) + offset, count, pack.lanes);
      return pack;
    }
    uint16_t bits[kLanes];
    Read<ushort4>(static_cast<const uint16_t*>(data) + offset, count, bits);
    return Widened(bits, type);
  }

  FO_INLINE void Store(void* data, int type, int64_t offset, int count) const {
    if (type == FO_FLOAT32) return Write<float4>(static_cast<float*>(data) + offset, count, lanes);
    uint16_t bits[kLanes];
    NarrowTo(type, bits);
    Write<ushort4>(static_cast<uint16_t*>(data) + offset, count, bits);
  }

  FO_INLINE Pack RoundedTo(int type) const {
    uint16_t bits[kLanes];
    NarrowTo(type, bits);
    return Widened(bits, type);
  }

  template <class Unsigned>
  static FO_INLINE Pack LoadBits(const Unsigned* data, int count) {
    Unsigned bits[kLanes];
    Read<FourOf<Unsigned>>(data, count, bits);
    return FromLanes([&](int i) { return BitCast<float>(uint32_t{bits[i]}); });
  }

  template <class Unsigned>
  FO_INLINE void StoreBits(Unsigned* data, int count) const {
    Unsigned bits[kLanes];
    FO_UNROLL for (int i = 0; i < kLanes; ++i) bits[i] = BitCast<uint32_t>(lanes[i]);
    Write<FourOf<Unsigned>>(data, count, bits);
  }

  static FO_INLINE Pack LaneNumbers() {
    return FromLanes([&](int i) { return BitCast<float>(i); });
  }

  template <class Function, class... Packs>
  static FO_INLINE Pack MapBits(Function function, Packs... packs) {
    Pack pack;
    FO_UNROLL for (int i = 0; i < kLanes; ++i) {
      pack.lanes[i] = BitCast<float>(function(BitCast<uint32_t>(packs.lanes[i])...));
    }
    return pack;
  }

  // Four neighbouring threads hold a block. Unless kWhole, the others of their warp may have left.
  FO_INLINE Pack LargestInBlock() const {
    float largest = fmaxf(fmaxf(lanes[0], lanes[1]), fmaxf(lanes[2], lanes[3]));
#if defined(__CUDA_ARCH__) || !defined(__CUDACC__)
    static_assert(FO_BLOCK == 4 * kLanes);
    const unsigned present = kWhole ? ~0u : 0xfu << (threadIdx.x & 28);
    largest = fmaxf(largest, __shfl_xor_sync(present, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(present, largest, 2));
#endif
    return largest;
  }

  FO_INLINE uint32_t FirstBits() const { return BitCast<uint32_t>(lanes[0]); }

  // A team is a warp. Both partners of a shuffle add the same two values, so all get the same bits.
  static FO_INLINE double SumOverTeam(double sum) {
#if defined(__CUDA_ARCH__) || !defined(__CUDACC__)
    FO_UNROLL for (int distance = kTeam / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(~0u, sum, distance);
    }
#endif
    return sum;
  }

  // In float32, as most GPUs have a 64th of its speed in float64. By Blue's method it sums at three
  // scales, of which one neither overflows nor underflows. The usual one is compensated.
  class SquareSum {
   public:
    FO_INLINE void Add(Pack pack, int count) {
      float squares = -excess_;
      FO_UNROLL for (int i = 0; i < kLanes; ++i) {
        const float lane = i < count ? pack.lanes[i] : 0.0f;
        const float shrunk = lane * (1 / kScale), grown = lane * kScale;
        squares = fmaf(lane, lane, squares);
        of_large_ = fmaf(shrunk, shrunk, of_large_);
        of_small_ = fmaf(grown, grown, of_small_);
      }
      const float total = total_ + squares;
      excess_ = (total - total_) - squares;
      total_ = total;
    }

    FO_INLINE double Total() const {
      constexpr double kSquaredScale = double{kScale} * kScale;
      if (total_ < 0x1p-60f) return of_small_ * (1 / kSquaredScale);
      return total_ < 0x1p100f ? total_ : of_large_ * kSquaredScale;
    }

   private:
    static constexpr float kScale = 0x1p80f;
    float total_ = 0, excess_ = 0, of_large_ = 0, of_small_ = 0;
  };

#define FO_PACK_OPERATOR(op)                                           \
  friend FO_INLINE Pack operator op(Pack a, Pack b) {                  \
    return FromLanes([&](int i) { return a.lanes[i] op b.lanes[i]; }); \
  }
  FO_PACK_OPERATOR(+)
  FO_PACK_OPERATOR(-)
  FO_PACK_OPERATOR(*)
  FO_PACK_OPERATOR(/)
#undef FO_PACK_OPERATOR

  friend FO_INLINE Pack Sqrt(Pack x) {
    return FromLanes([&](int i) { return sqrtf(x.lanes[i]); });
  }

  // Comparisons and not fmaxf or fminf, here and below: those would hide a NaN.
  friend FO_INLINE Pack Max(Pack a, Pack b) {
    return FromLanes([&](int i) { return a.lanes[i] > b.lanes[i] ? a.lanes[i] : b.lanes[i]; });
  }

  friend FO_INLINE Pack Sign(Pack x) {
    return FromLanes([&](int i) {
      const float lane = x.lanes[i];
      return lane > 0 ? 1.0f : lane < 0 ? -1.0f : lane;
    });
  }

  friend FO_INLINE Pack Clamp(Pack x, float limit) {
    return FromLanes([&](int i) { return fusedopt::Clamp(x.lanes[i], limit); });
  }

  friend FO_INLINE Pack Mantissa(Pack x) {
    return FromLanes([&](int i) { return fusedopt::Mantissa(x.lanes[i]); });
  }

  friend FO_INLINE Pack Exponent(Pack x) {
    return FromLanes([&](int i) { return fusedopt::Exponent(x.lanes[i]); });
  }

  friend FO_INLINE Pack PowerOfTwo(Pack n) {
    return FromLanes([&](int i) { return fusedopt::PowerOfTwo(n.lanes[i]); });
  }

  friend FO_INLINE Pack IfEqual(Pack a, Pack b, Pack then, Pack otherwise) {
    return FromLanes(
        [&](int i) { return a.lanes[i] == b.lanes[i] ? then.lanes[i] : otherwise.lanes[i]; });
  }

  float lanes[kLanes];

 private:
  template <class Unsigned>
  using FourOf = std::conditional_t<sizeof(Unsigned) == 1, uchar4, ushort4>;

  static FO_INLINE Pack Widened(const uint16_t (&bits)[kLanes], int type) {
    if (type == FO_BFLOAT16) return FromLanes([&](int i) { return WidenBfloat16(bits[i]); });
    return FromLanes([&](int i) { return WidenHalf(bits[i]); });
  }

  FO_INLINE void NarrowTo(int type, uint16_t (&bits)[kLanes]) const {
    if (type == FO_BFLOAT16) {
      FO_UNROLL for (int i = 0; i < kLanes; ++i) bits[i] = NarrowBfloat16(lanes[i]);
    } else {
      FO_UNROLL for (int i = 0; i < kLanes; ++i) bits[i] = NarrowHalf(lanes[i]);
    }
  }

  template <class Vector>
  static FO_INLINE bool IsOneAccess(const void* address, int count) {
    return kWhole || (count == kLanes && IsAlignedFor<Vector>(address));
  }

  template <class Vector, class Element>
  static FO_INLINE void Read(const Element* from, int count, Element (&to)[kLanes]) {
    if (IsOneAccess<Vector>(from, count)) {
      const Vector vector = *reinterpret_cast<const Vector*>(from);
      to[0] = vector.x, to[1] = vector.y, to[2] = vector.z, to[3] = vector.w;
    } else {
      FO_UNROLL for (int i = 0; i < kLanes; ++i) to[i] = i < count ? from[i] : Element{};
    }
  }

  template <class Vector, class Element>
  static FO_INLINE void Write(Element* to, int count, const Element (&from)[kLanes]) {
    if (IsOneAccess<Vector>(to, count)) {
      *reinterpret_cast<Vector*>(to) = Vector{from[0], from[1], from[2], from[3]};
    } else {
      FO_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < count) to[i] = from[i];
      }
    }
  }
};

}  // namespace fusedopt::cuda

namespace fusedopt {

template <int kRound>
constexpr bool kOnlyWholePacks<cuda::Pack<true, kRound>> = true;
template <int kRound>
constexpr int kPacksPerRound<cuda::Pack<true, kRound>> = kRound;

// Loads at once, into registers that nothing reads until the value is taken.
template <int kRound>
class Fetched<cuda::Pack<true, kRound>> {
  using P = cuda::Pack<true, kRound>;

 public:
  FO_INLINE void Fetch(const void* data, int element_bytes, Place place) {
    const char* from = static_cast<const char*>(data) + place.offset * uint32_t(element_bytes);
    if (element_bytes == 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(from);
      words_[0] = four.x, words_[1] = four.y, words_[2] = four.z, words_[3] = four.w;
    } else if (element_bytes == 2) {
      const uint2 two = *reinterpret_cast<const uint2*>(from);
      words_[0] = two.x, words_[1] = two.y;
    } else {
      words_[0] = *reinterpret_cast<const uint32_t*>(from);
    }
  }

  FO_INLINE void FetchScale(const uint8_t* scale) { scale_ = *scale; }

  FO_INLINE P Values(const void* data, int type, Place place) const {
    if (type == FO_FLOAT32) return Bits<uint32_t>(data, place);
    if (type == FO_BFLOAT16)
      return P::FromLanes([&](int i) { return WidenBfloat16(At<uint16_t>(i)); });
    return P::FromLanes([&](int i) { return cuda::WidenHalf(At<uint16_t>(i)); });
  }

  template <class Unsigned>
  FO_INLINE P Bits(const void*, Place) const {
    return P::FromLanes([&](int i) { return BitCast<float>(uint32_t{At<Unsigned>(i)}); });
  }

  FO_INLINE uint32_t Scale(const uint8_t*) const { return scale_; }

 private:
  template <class Unsigned>
  FO_INLINE Unsigned At(int lane) const {
    const int byte = lane * sizeof(Unsigned);
    return words_[byte / 4] >> (byte % 4 * 8);
  }

  uint32_t words_[cuda::kLanes], scale_ = 0;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_CUDA_PACK_H_
