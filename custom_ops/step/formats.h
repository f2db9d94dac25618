// The formats of low-precision state, lane by lane: bfloat16, and "int8", which is a block-scaled
// 8-bit float. W holds bits: it is uint32_t, or a vector of those.
// tf_fusedopt/_backends/formats.py has the same arithmetic, and docs/step.md describes them.
#ifndef FUSEDOPT_STEP_FORMATS_H_
#define FUSEDOPT_STEP_FORMATS_H_

#include "abi.h"
#include "rules/rule.h"

namespace fusedopt {

// A backend specializes it for its vector.
template <class W>
struct FloatsOf {
  using Type = float;
};

template <class W>
FO_INLINE typename FloatsOf<W>::Type AsFloats(W bits) {
  return BitCast<typename FloatsOf<W>::Type>(bits);
}

constexpr uint32_t kSignBit = 0x80000000, kQuietNan = 0x7fc00000;

// A GPU takes this with no instruction of its own, and the next two in one each.
template <class W>
FO_INLINE typename FloatsOf<W>::Type Absolute(W bits) {
#ifdef __CUDA_ARCH__
  return fabsf(AsFloats(bits));
#else
  return AsFloats(bits & ~kSignBit);
#endif
}

// Of floats, where `b` is NaN only if `a` is.
template <class F>
FO_INLINE F Larger(F a, F b) {
#ifdef __CUDA_ARCH__
  return fmaxf(a, b);
#else
  return a > b ? a : b;
#endif
}

template <class F>
FO_INLINE F Smaller(F a, F b) {
#ifdef __CUDA_ARCH__
  return fminf(a, b);
#else
  return a < b ? a : b;
#endif
}

// MurmurHash3's finalizer.
FO_INLINE uint32_t Mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6b;
  x = (x ^ (x >> 13)) * 0xc2b2ae35;
  return x ^ (x >> 16);
}

// The arrays that can be in low precision: the slots, and then the weight with its master.
constexpr int kWeightArray = FO_MAX_SLOTS, kArrays = FO_MAX_SLOTS + 1;

// An array's seed in one update is this, plus its number, mixed again.
FO_INLINE uint32_t TensorSeed(int64_t update_number, uint32_t key) {
  return Mix(static_cast<uint32_t>(update_number)) + key * kArrays;
}

// An element's draws are independent from update to update, as the seeds are.
constexpr uint32_t kGoldenStep = 0x9e3779b1;
FO_INLINE uint32_t RandomCounter(int64_t element, uint32_t tensor_seed, int array) {
  return static_cast<uint32_t>(element) * kGoldenStep + Mix(tensor_seed + array);
}

// Of which the upper bits are used. Two counters always lie the same distance apart, so their
// elements would round alike. This permutation makes the distance depend on the seed.
template <class W>
FO_INLINE W RandomBits(W counter) {
  return counter * (counter + counter + 1);
}

// Moves a magnitude to where float32's upper bits are those of a small float, whose least normal
// number is `least`. That takes no denormal, which a thread may flush.
template <class W>
FO_INLINE W Lifted(W bits, W least) {
  const auto a = Absolute(bits), n = AsFloats(least);
  return BitCast<W>(a + Larger(a, n));
}

template <class W>
FO_INLINE W Lowered(W lifted, W least) {
  const auto half = AsFloats(lifted) * 0.5f, rest = AsFloats(lifted) - AsFloats(least);
  return BitCast<W>(Smaller(half, rest));
}

// These two round up with the chance that makes the result unbiased, and return a float32.
template <class W>
FO_INLINE W RoundedToBfloat16(W bits, W random) {
  return AsFloats(bits) == AsFloats(bits) ? (bits + (random >> 16)) & 0xffff0000 : W{} + kQuietNan;
}

template <class W>
FO_INLINE W RoundedToFloat16(W bits, W random) {
  const W least = W{} + BitCast<uint32_t>(0x1p-14f);
  const W lifted = (Lifted(bits, least) + (random >> 19)) & 0xffffe000;
  return AsFloats(bits) == AsFloats(bits) ? Lowered(lifted, least) | (bits & kSignBit) : bits;
}

template <class W>
FO_INLINE W RoundedAtRandom(W bits, int type, W random) {
  return type == FO_BFLOAT16 ? RoundedToBfloat16(bits, random) : RoundedToFloat16(bits, random);
}

// The weight is rounded to even, so a tie can lie one step beyond int16. It loses its last bit.
template <class W>
FO_INLINE W RemainderOf(W master, W weight) {
  const W difference = master - weight;
  return (difference == 0x8000 ? W{} + 0x7fff : difference) & 0xffff;
}

template <class W>
FO_INLINE W WithRemainder(W weight, W remainder) {
  return weight + ((remainder ^ 0x8000) - 0x8000);
}

FO_INLINE int64_t RoundUpToBlocks(int64_t size) { return (size + FO_BLOCK - 1) & -FO_BLOCK; }

// A float of 8 bits with a mantissa of 3, and a sign if kSigned. Its block gives the least normal
// number. The largest code stands for all that is not finite.
template <bool kSigned>
struct Byte {
  static constexpr uint32_t kNotFinite = kSigned ? 0x7f : 0xff, kOctaves = kSigned ? 14 : 30;
  static constexpr float kLargest = 0x1p126f;  // Lifted doubles it.

  template <class W>
  static FO_INLINE W FiniteMagnitude(W bits) {
    return Absolute(bits) <= kLargest ? BitCast<W>(Absolute(bits)) : W{};
  }

  // The smallest that leaves room to round `largest` up. So stored values are stored again exactly.
  template <class W>
  static FO_INLINE W LeastNormal(W largest) {
    const W floor = W{} + ((kOctaves + 4) << 23);  // Keeps every code a normal float32.
    return ((largest > floor ? largest : floor) + (0x1fffff - (kOctaves << 23))) & 0x7f800000;
  }

  template <class W>
  static FO_INLINE W SignCode(W bits) {
    return kSigned ? (bits >> 24) & 0x80 : W{};
  }

  template <class W>
  static FO_INLINE W CodeOfMagnitude(W bits, W least, W random) {
    const W code = (Lifted(bits, least) - least + (random >> 12)) >> 20;
    if (kSigned) return code;
    // Rules divide by these, so what is positive stays so.
    const W magnitude = bits & ~kSignBit, one = W{} + 1,
            least_code = magnitude < one ? magnitude : one;
    return code > least_code ? code : least_code;
  }

  template <class W>
  static FO_INLINE W EncodeFinite(W bits, W least, W random) {
    return CodeOfMagnitude(bits, least, random) | SignCode(bits);
  }

  // This and Decode compute both cases and pick one, as a branch for each lane costs a GPU more.
  template <class W>
  static FO_INLINE W Encode(W bits, W least, W random) {
    const W finite = CodeOfMagnitude(bits, least, random);
    return (Absolute(bits) <= kLargest ? finite : W{} + kNotFinite) | SignCode(bits);
  }

  template <class W>
  static FO_INLINE W CodeOf(W byte) {
    return kSigned ? byte & kNotFinite : byte;
  }

  template <class W>
  static FO_INLINE W LiftedCode(W byte, W least) {
    return (CodeOf(byte) << 20) + least;
  }

  template <class W>
  static FO_INLINE W DecodeFinite(W byte, W least) {
    const W bits = Lowered(LiftedCode(byte, least), least);
    return kSigned ? bits | ((byte << 24) & kSignBit) : bits;
  }

  template <class W>
  static FO_INLINE W Decode(W byte, W least) {
    const W finite = DecodeFinite(byte, least), limit = LiftedCode(W{} + kNotFinite, least);
    return AsFloats(LiftedCode(byte, least)) < AsFloats(limit) ? finite : W{} + kQuietNan;
  }
};

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_FORMATS_H_
