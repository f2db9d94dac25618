// Between a narrow array and a tile of float32, for cpu/staging.h. It is a part of kernels.cc.
#ifndef FUSEDOPT_CPU_TILES_H_
#define FUSEDOPT_CPU_TILES_H_

#include <utility>

#include "cpu/kernels.h"
#include "cpu/pack.h"

namespace fusedopt::cpu {
namespace {

// Calls body(storage, place in the tile) for each pack, in a loop that knows the array's format.
// The array is the storage's weight, or its first slot.
template <class Body>
FO_INLINE void WalkTile(const FoTensor& given, int array, int64_t begin, int64_t end, uint32_t seed,
                        Body body) {
  const auto walk = [&](const FoTensor& tensor) FO_LAMBDA {
    const auto visit = [&](int64_t offset, int count) FO_LAMBDA {
      body(Storage<Pack, true>(tensor, {offset, count, 0, 0}, seed),
           Place{offset - begin, count, 0, 0});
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

void WidenTile(const FoTensor& tensor, int array, int64_t begin, int64_t end, float* tile) {
  WalkTile(tensor, array, begin, end, 0, [&](const auto& storage, Place place) FO_LAMBDA {
    StoreFloats(tile, place, array == kWeightArray ? storage.Weight() : storage.Slot(0));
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
template <bool kSigned, class Prefetch>
FO_INLINE int64_t NarrowBlocks(const FoTensor& tensor, int array, int64_t begin, int64_t end,
                               const float* tile, uint32_t seed, Prefetch prefetch) {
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
  Pack random = RandomPack<Pack>(begin, seed, array);
  for (int block = 0; block < blocks; ++block) {
    const int64_t offset = begin + block * FO_BLOCK;
    prefetch(offset);
    const Words least = Words{} + leasts[block];
    Pack::MapBits([&](Words bits, Words own)
                      FO_LAMBDA { return Format::EncodeFinite(bits, least, own); },
                  Pack::Load(tile, FO_FLOAT32, block * FO_BLOCK, FO_BLOCK), random)
        .StoreBits(bytes + offset, FO_BLOCK);
    random =
        Pack::MapBits([](Words own) FO_LAMBDA { return own + kGoldenStep * FO_BLOCK; }, random);
  }
  return begin + blocks * FO_BLOCK;
}

void NarrowTile(const FoTensor& tensor, int array, int64_t begin, int64_t end, const float* tile,
                uint32_t seed) {
  // The memory would idle meanwhile. One array's loop fetches the next tile's weight, and another's
  // its gradient.
  const bool of_gradient = array == 1 && tensor.source == FO_DENSE;
  const int size = (of_gradient ? tensor.gradient_type : tensor.weight_type) == FO_FLOAT32 ? 4 : 2;
  const uintptr_t next =
      reinterpret_cast<uintptr_t>(of_gradient ? tensor.gradient : tensor.weight) +
      (end - begin) * size;
  const auto prefetch = [&](int64_t offset) FO_LAMBDA {
    __builtin_prefetch(reinterpret_cast<const void*>(next + offset * size), 0, 2);
  };
  int64_t rest = begin;
  if (array != kWeightArray) {
    if (tensor.slot_formats[array] == FO_SIGNED_BYTES) {
      rest = NarrowBlocks<true>(tensor, array, begin, end, tile, seed, prefetch);
    } else if (tensor.slot_formats[array] == FO_UNSIGNED_BYTES) {
      rest = NarrowBlocks<false>(tensor, array, begin, end, tile, seed, prefetch);
    }
    seed += array;  // The storage takes it for the first slot.
  }
  WalkTile(tensor, array, rest, end, seed, [&](const auto& storage, Place place) FO_LAMBDA {
    prefetch(rest + place.offset);
    const Pack value = LoadFloats<Pack>(tile + (rest - begin), place);
    array == kWeightArray ? storage.StoreWeight(value) : storage.StoreSlot(0, value);
  });
}

}  // namespace
}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_CPU_TILES_H_
