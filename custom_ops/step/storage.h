// Loads and stores a tensor's weight and slots in their formats. Rules see float32 alone.
//
// Beyond step/walk.h, it needs a pack's lanes as bits:
//
//   template <class Unsigned> static P LoadBits(const Unsigned* data, int count);  // 8 or 16 bits
//   template <class Unsigned> void StoreBits(Unsigned* data, int count) const;
//   static P LaneNumbers();                         // 0, 1, ...
//   static P MapBits(function, P... operands);      // As in step/formats.h.
//   P LargestInBlock() const;  // In every lane. All who hold a part of the block call it.
//   uint32_t FirstBits() const;
#ifndef FUSEDOPT_STEP_STORAGE_H_
#define FUSEDOPT_STEP_STORAGE_H_

#include "step/formats.h"
#include "step/walk.h"

namespace fusedopt {

template <class P>
FO_INLINE P LoadFloats(const void* data, Place place) {
  return P::Load(data, FO_FLOAT32, place.offset, place.count);
}

template <class P>
FO_INLINE void StoreFloats(void* data, Place place, P value) {
  value.Store(data, FO_FLOAT32, place.offset, place.count);
}

FO_INLINE bool IsNarrow(const FoTensor& tensor) {
  return tensor.master_format | tensor.slot_formats[0] | tensor.slot_formats[1] |
         tensor.slot_formats[2];
}

// A pass that is compiled without kNarrow takes no tensor that IsNarrow.
template <class P, bool kNarrow = true>
FO_INLINE P LoadWeight(const FoTensor& tensor, Place place) {
  const P stored = P::Load(tensor.weight, tensor.weight_type, place.offset, place.count);
  if (tensor.weight_type == FO_FLOAT32 || !tensor.master) return stored;
  P master;
  if (kNarrow && tensor.master_format == FO_REMAINDER) {
    const auto* remainders = static_cast<const uint16_t*>(tensor.master) + place.offset;
    master = P::MapBits([](auto w, auto rest) FO_LAMBDA { return WithRemainder(w, rest); }, stored,
                        P::LoadBits(remainders, place.count));
  } else {
    master = LoadFloats<P>(tensor.master, place);
  }
  // Where the two disagree, something else has assigned the variable, and the master follows.
  return IfEqual(master.RoundedTo(tensor.weight_type), stored, master, stored);
}

// Where the scale of an element's block lies, in a slot of bytes.
FO_INLINE int64_t ScaleOffset(const FoTensor& tensor, int64_t element) {
  return RoundUpToBlocks(tensor.size) + static_cast<uint64_t>(element) / FO_BLOCK;
}

template <class P>
FO_INLINE P RandomPack(int64_t element, uint32_t seed, int array) {
  const uint32_t first = RandomCounter(element, seed, array);
  return P::MapBits([&](auto lane) FO_LAMBDA { return RandomBits(lane * kGoldenStep + first); },
                    P::LaneNumbers());
}

template <class P>
FO_INLINE P LoadAccumulator(const FoTensor& tensor, Place place) {
  return P::Load(tensor.accumulator, tensor.accumulator_type, place.offset, place.count);
}

// Of a value that its type holds exactly.
template <class P>
FO_INLINE void StoreAccumulator(const FoTensor& tensor, Place place, P value) {
  value.Store(tensor.accumulator, tensor.accumulator_type, place.offset, place.count);
}

template <class P>
FO_INLINE P RoundedPack(P value, int type, P random) {
  return P::MapBits([&](auto bits, auto own) FO_LAMBDA { return RoundedAtRandom(bits, type, own); },
                    value, random);
}

// One pack of a tensor.
template <class P, bool kNarrow>
class Storage {
 public:
  FO_INLINE Storage(const FoTensor& tensor, Place place, uint32_t seed)
      : tensor_(tensor), place_(place), seed_(seed) {}

  FO_INLINE P Weight() const { return LoadWeight<P, kNarrow>(tensor_, place_); }

  FO_INLINE void StoreWeight(P w) const {
    if (tensor_.weight_type == FO_FLOAT32) return StoreFloats(tensor_.weight, place_, w);
    if constexpr (kNarrow) {
      if (tensor_.master_format == FO_NO_MASTER) w = Rounded(w, tensor_.weight_type, kWeightArray);
    }
    w.Store(tensor_.weight, tensor_.weight_type, place_.offset, place_.count);
    if constexpr (kNarrow) {
      if (tensor_.master_format == FO_REMAINDER) {
        return P::MapBits([](auto full, auto half) FO_LAMBDA { return RemainderOf(full, half); }, w,
                          w.RoundedTo(FO_BFLOAT16))
            .StoreBits(static_cast<uint16_t*>(tensor_.master) + place_.offset, place_.count);
      }
    }
    if (tensor_.master) StoreFloats(tensor_.master, place_, w);
  }

  FO_INLINE P Slot(int i) const {
    const void* data = tensor_.slots[i];
    if constexpr (kNarrow) {
      const int format = tensor_.slot_formats[i];
      if (format == FO_SIGNED_BYTES) return LoadBytes<true>(data);
      if (format == FO_UNSIGNED_BYTES) return LoadBytes<false>(data);
      if (format == FO_HALVES) return P::Load(data, FO_BFLOAT16, place_.offset, place_.count);
    }
    return LoadFloats<P>(data, place_);
  }

  FO_INLINE void StoreSlot(int i, P value) const {
    void* data = tensor_.slots[i];
    if constexpr (kNarrow) {
      const int format = tensor_.slot_formats[i];
      if (format == FO_SIGNED_BYTES) return StoreBytes<true>(data, value, i);
      if (format == FO_UNSIGNED_BYTES) return StoreBytes<false>(data, value, i);
      if (format == FO_HALVES) {
        return P::MapBits([](auto bits) FO_LAMBDA { return bits >> 16; },
                          Rounded(value, FO_BFLOAT16, i))
            .StoreBits(static_cast<uint16_t*>(data) + place_.offset, place_.count);
      }
    }
    StoreFloats(data, place_, value);
  }

 private:
  FO_INLINE P Random(int array) const { return RandomPack<P>(place_.offset, seed_, array); }

  FO_INLINE P Rounded(P value, int type, int array) const {
    return RoundedPack(value, type, Random(array));
  }

  // The codes fill whole blocks, so a tail needs no care here.
  template <bool kSigned>
  FO_INLINE P LoadBytes(const void* data) const {
    const auto* bytes = static_cast<const uint8_t*>(data);
    const uint32_t least = uint32_t{bytes[ScaleOffset(tensor_, place_.offset)]} << 23;
    return P::MapBits(
        [&](auto byte) FO_LAMBDA { return Byte<kSigned>::Decode(byte, decltype(byte){} + least); },
        P::LoadBits(bytes + place_.offset, P::kLanes));
  }

  template <bool kSigned>
  FO_INLINE void StoreBytes(void* data, P value, int array) const {
    using Format = Byte<kSigned>;
    if (place_.count < P::kLanes) {
      const uint32_t count = place_.count;
      value = P::MapBits([&](auto bits, auto lane)
                             FO_LAMBDA { return lane < count ? bits : decltype(bits){}; },
                         value, P::LaneNumbers());
    }
    const P magnitudes =
        P::MapBits([](auto bits) FO_LAMBDA { return Format::FiniteMagnitude(bits); }, value);
    const P least = P::MapBits([](auto largest) FO_LAMBDA { return Format::LeastNormal(largest); },
                               magnitudes.LargestInBlock());
    const auto encode = [&](auto bits, auto own_least, auto random)
                            FO_LAMBDA { return Format::Encode(bits, own_least, random); };
    auto* bytes = static_cast<uint8_t*>(data);
    P::MapBits(encode, value, least, Random(array)).StoreBits(bytes + place_.offset, P::kLanes);
    if (P::kLanes == FO_BLOCK || place_.offset % FO_BLOCK == 0) {
      bytes[ScaleOffset(tensor_, place_.offset)] = least.FirstBits() >> 23;
    }
  }

  const FoTensor& tensor_;
  const Place place_;
  const uint32_t seed_;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_STORAGE_H_
