// Converts between a low-precision array and a tile of float32, for cpu/staging.h. It is a part of
// kernels.cc.
#ifndef FUSEDOPT_CPU_TILES_H_
#define FUSEDOPT_CPU_TILES_H_

#include <utility>

#include "cpu/kernels.h"
#include "cpu/pack.h"

namespace fusedopt::cpu {
namespace {

// Calls body(tensor, place, place in the tile) for each pack, in a loop that knows the array's
// format. The array is that tensor's weight, or its first slot.
template <class Body>
FO_INLINE void WalkTile(const FoTensor& given, int array, int64_t begin, int64_t end, Body body) {
  const auto walk = [&](const FoTensor& tensor) FO_LAMBDA {
    const auto visit = [&](int64_t offset, int count) FO_LAMBDA {
      body(tensor, Place{offset, count, 0, 0}, Place{offset - begin, count, 0, 0});
    };
    int64_t offset = begin;
    for (; offset + Pack::kLanes <= end; offset += Pack::kLanes) visit(offset, Pack::kLanes);
    if (offset < end) visit(offset, end - offset);
  };
  FoTensor tensor = given;
  if (array == kWeightArray) {
    if (given.master_format != FO_REMAINDER) return walk(tensor);
    tensor.master_format = FO_REMAINDER, tensor.weight_type = FO_BFLOAT16;
    return walk(tensor);
  }
  tensor.slots[0] = given.slots[array];
  const auto walk_as = [&](FoSlotFormat format) FO_LAMBDA {
    tensor.slot_formats[0] = format;
    walk(tensor);
  };
  if (given.slot_formats[array] == FO_HALVES) return walk_as(FO_HALVES);
  if (given.slot_formats[array] == FO_SIGNED_BYTES) return walk_as(FO_SIGNED_BYTES);
  walk_as(FO_UNSIGNED_BYTES);
}

// The memory would idle while a tile is converted, so those loops fetch the next tile. The second
// slot's fetch its gradient, and the other arrays' its weight: one half in widening, and the other
// in narrowing.
class NextTile {
 public:
  FO_INLINE NextTile(const FoTensor& tensor, int array, int64_t begin, int64_t end, int half) {
    const void* data = tensor.weight;
    int type = tensor.weight_type;
    if (array == 1 && tensor.source == FO_DENSE) {
      data = tensor.gradient, type = tensor.gradient_type;
    } else if (array == 1 && tensor.source == FO_ACCUMULATED) {
      data = tensor.accumulator, type = tensor.accumulator_type;
    }
    half_size_ = type == FO_FLOAT32 ? 2 : 1;
    first_ = reinterpret_cast<uintptr_t>(data) + (2 * end + half * (end - begin)) * half_size_;
  }

  // With each element's place in the present tile.
  FO_INLINE void Fetch(int64_t element) const { Prefetch(first_ + element * half_size_); }

  static FO_INLINE void Prefetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }

 private:
  uintptr_t first_;
  int half_size_;
};

// Loads what LoadSlot would, with the scales of kWidth blocks together. Returns where it stopped:
// before a tail, or at the start if a value is not finite.
template <bool kSigned>
FO_INLINE int64_t WidenBlocks(const FoTensor& tensor, int array, int64_t begin, int64_t end,
                              float* tile, const NextTile& next) {
  using Format = Byte<kSigned>;
  const auto* bytes = static_cast<const uint8_t*>(tensor.slots[array]);
  const uint8_t *codes = bytes + begin, *scales = bytes + ScaleOffset(tensor, begin);
  const int blocks = (end - begin) / (kWidth * FO_BLOCK) * kWidth;
  uint32_t leasts[kTileElements / FO_BLOCK];
  for (int block = 0; block < blocks; block += kWidth) {
    const Words least = Extend(scales + block) << 23;
    memcpy(leasts + block, &least, sizeof(least));
  }
  Integers worst{};
  for (int block = 0; block < blocks; ++block) {
    next.Fetch(block * FO_BLOCK);
    const Words least = Words{} + leasts[block];
    const auto decode = [&](Words byte) FO_LAMBDA {
      const Integers code = (Integers)Format::CodeOf(byte);
      worst = code > worst ? code : worst;
      return Format::DecodeFinite(byte, least);
    };
    Pack::MapBits(decode, Pack::LoadBits(codes + block * FO_BLOCK, FO_BLOCK))
        .Store(tile, FO_FLOAT32, block * FO_BLOCK, FO_BLOCK);
  }
  const bool is_finite = ((Words)LargestLane((Floats)(worst << 20)))[0] < Format::kNotFinite << 20;
  return is_finite ? begin + blocks * FO_BLOCK : begin;
}

void WidenTile(const FoTensor& tensor, int array, int64_t begin, int64_t end, float* tile) {
  const NextTile next(tensor, array, begin, end, 0);
  const int format = array == kWeightArray ? int{FO_FLOATS} : tensor.slot_formats[array];
  int64_t rest = begin;
  if (format == FO_SIGNED_BYTES) rest = WidenBlocks<true>(tensor, array, begin, end, tile, next);
  if (format == FO_UNSIGNED_BYTES) rest = WidenBlocks<false>(tensor, array, begin, end, tile, next);
  WalkTile(tensor, array, rest, end, [&](const FoTensor& known, Place from, Place to) FO_LAMBDA {
    next.Fetch(rest - begin + to.offset);
    const Pack value =
        array == kWeightArray ? LoadWeight<Pack>(known, from) : LoadSlot<Pack>(known, 0, from);
    StoreFloats(tile + (rest - begin), to, value);
  });
}

// Lane i gets the larger of lanes 2i and 2i + 1, where those of `b` follow those of `a`.
template <size_t... kLane>
FO_INLINE Integers LargerOfPairs(Integers a, Integers b, std::index_sequence<kLane...>) {
  const auto at = [&](size_t i) FO_LAMBDA { return i < kWidth ? a[i] : b[i - kWidth]; };
  const Integers even{at(2 * kLane)...}, odd{at(2 * kLane + 1)...};
  return even > odd ? even : odd;
}

// With kWidth blocks, lane i gets the largest magnitude in block i. As bits, a NaN is the largest.
template <int kBlocks>
FO_INLINE Integers LargestOfEach(const float* values) {
  if constexpr (kBlocks > 1) {
    return LargerOfPairs(LargestOfEach<kBlocks / 2>(values),
                         LargestOfEach<kBlocks / 2>(values + kBlocks / 2 * FO_BLOCK),
                         std::make_index_sequence<kWidth>());
  }
  Integers largest = LoadVector<Integers>(values) & ~kSignBit;
  FO_UNROLL for (int i = 1; i < Pack::kParts; ++i) {
    const Integers magnitude = LoadVector<Integers>(values + i * kWidth) & ~kSignBit;
    largest = magnitude > largest ? magnitude : largest;
  }
  return largest;
}

// Stores what Storage would, but finds the scales of kWidth blocks together. Returns where it
// stopped: before a tail, or before a value that is not finite.
template <bool kSigned>
FO_INLINE int64_t NarrowBlocks(const FoTensor& tensor, int array, int64_t begin, int64_t end,
                               const float* tile, uint32_t seed, const NextTile& next) {
  using Format = Byte<kSigned>;
  constexpr int kGroup = kWidth * FO_BLOCK;
  auto* bytes = static_cast<uint8_t*>(tensor.slots[array]);
  uint8_t* scales = bytes + ScaleOffset(tensor, begin);
  const int blocks = (end - begin) / kGroup * kWidth;
  uint32_t leasts[kTileElements / FO_BLOCK];
  Words worst{};
  for (int block = 0; block < blocks; block += kWidth) {
    const Words largest = (Words)LargestOfEach<kWidth>(tile + block * FO_BLOCK);
    const Words least = Format::LeastNormal(largest);
    worst = largest > worst ? largest : worst;
    memcpy(leasts + block, &least, sizeof(least));
    Truncate(least >> 23, scales + block);
  }
  for (int lane = 0; lane < kWidth; ++lane) {
    if (worst[lane] > BitCast<uint32_t>(Format::kLargest)) return begin;
  }
  // The bits are quadratic in the element, so two additions take them to the next block.
  constexpr uint32_t kStride = kGoldenStep * FO_BLOCK;
  Pack random = RandomPack<Pack>(begin, seed, array);
  Pack rise = Pack::MapBits([](Words next, Words own) FO_LAMBDA { return next - own; },
                            RandomPack<Pack>(begin + FO_BLOCK, seed, array), random);
  for (int block = 0; block < blocks; ++block) {
    const int64_t offset = begin + block * FO_BLOCK;
    next.Fetch(block * FO_BLOCK);
    NextTile::Prefetch(reinterpret_cast<uintptr_t>(bytes) + end + block * FO_BLOCK);
    const Words least = Words{} + leasts[block];
    Pack::MapBits([&](Words bits, Words own)
                      FO_LAMBDA { return Format::EncodeFinite(bits, least, own); },
                  Pack::Load(tile, FO_FLOAT32, block * FO_BLOCK, FO_BLOCK), random)
        .StoreBits(bytes + offset, FO_BLOCK);
    random =
        Pack::MapBits([](Words own, Words more) FO_LAMBDA { return own + more; }, random, rise);
    rise = Pack::MapBits([](Words own) FO_LAMBDA { return own + 4 * kStride * kStride; }, rise);
  }
  return begin + blocks * FO_BLOCK;
}

void NarrowTile(const FoTensor& tensor, int array, int64_t begin, int64_t end, const float* tile,
                uint32_t seed) {
  const NextTile next(tensor, array, begin, end, 1);
  int64_t rest = begin;
  if (array != kWeightArray) {
    if (tensor.slot_formats[array] == FO_SIGNED_BYTES) {
      rest = NarrowBlocks<true>(tensor, array, begin, end, tile, seed, next);
    } else if (tensor.slot_formats[array] == FO_UNSIGNED_BYTES) {
      rest = NarrowBlocks<false>(tensor, array, begin, end, tile, seed, next);
    }
    seed += array;  // The storage takes it for the first slot.
  }
  WalkTile(tensor, array, rest, end, [&](const FoTensor& known, Place to, Place from) FO_LAMBDA {
    next.Fetch(rest - begin + from.offset);
    const Pack value = LoadFloats<Pack>(tile + (rest - begin), from);
    const Storage<Pack, true> storage(known, to, seed);
    array == kWeightArray ? storage.StoreWeight(value) : storage.StoreSlot(0, value);
  });
}

}  // namespace
}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_CPU_TILES_H_
