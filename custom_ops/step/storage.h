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

FO_INLINE bool IsLowPrecision(const FoTensor& tensor) {
  return tensor.master_format | tensor.slot_formats[0] | tensor.slot_formats[1] |
         tensor.slot_formats[2];
}

FO_INLINE int BytesOf(int type) { return type == FO_FLOAT32 ? 4 : 2; }

FO_INLINE int BytesOfSlot(int format) {
  return format == FO_FLOATS ? 4 : format == FO_HALVES ? 2 : 1;
}

// A pack's elements in one array. A pass fetches all of its arrays before it takes the first value,
// so that a GPU waits for memory once. A CPU overlaps loads by itself, so this version loads only
// when a value is taken. That is why those calls name the array again.
template <class P>
struct Fetched {
  FO_INLINE void Fetch(const void* /*data*/, int /*element_bytes*/, Place) {}
  FO_INLINE void FetchScale(const uint8_t*) {}

  FO_INLINE P Values(const void* data, int type, Place place) const {
    return P::Load(data, type, place.offset, place.count);
  }

  template <class Unsigned>
  FO_INLINE P Bits(const void* data, Place place) const {
    return P::LoadBits(static_cast<const Unsigned*>(data) + place.offset, place.count);
  }

  FO_INLINE uint32_t Scale(const uint8_t* scale) const { return *scale; }
};

// A pass that is compiled without kLowPrecision takes no tensor that IsLowPrecision.
template <class P, bool kLowPrecision = true>
class FetchedWeight {
 public:
  FO_INLINE void Fetch(const FoTensor& tensor, Place place) {
    stored_.Fetch(tensor.weight, BytesOf(tensor.weight_type), place);
    if (!HasMaster(tensor)) return;
    master_.Fetch(tensor.master, HasRemainder(tensor) ? 2 : 4, place);
  }

  FO_INLINE P Value(const FoTensor& tensor, Place place) const {
    const P stored = stored_.Values(tensor.weight, tensor.weight_type, place);
    if (!HasMaster(tensor)) return stored;
    P master;
    if (HasRemainder(tensor)) {
      master = P::MapBits([](auto w, auto rest) FO_LAMBDA { return WithRemainder(w, rest); },
                          stored, master_.template Bits<uint16_t>(tensor.master, place));
    } else {
      master = master_.Values(tensor.master, FO_FLOAT32, place);
    }
    // Where the two disagree, something else has assigned the variable, and the master follows.
    return IfEqual(master.RoundedTo(tensor.weight_type), stored, master, stored);
  }

 private:
  static FO_INLINE bool HasRemainder(const FoTensor& tensor) {
    return kLowPrecision && tensor.master_format == FO_REMAINDER;
  }

  static FO_INLINE bool HasMaster(const FoTensor& tensor) {
    return tensor.weight_type != FO_FLOAT32 && tensor.master;
  }

  Fetched<P> stored_, master_;
};

template <class P>
FO_INLINE P LoadWeight(const FoTensor& tensor, Place place) {
  FetchedWeight<P> weight;
  weight.Fetch(tensor, place);
  return weight.Value(tensor, place);
}

// Where the scale of an element's block lies, in a slot of bytes.
FO_INLINE int64_t ScaleOffset(const FoTensor& tensor, int64_t element) {
  return RoundUpToBlocks(tensor.size) + static_cast<uint64_t>(element) / FO_BLOCK;
}

template <class P, bool kLowPrecision = true>
class FetchedSlot {
 public:
  FO_INLINE void Fetch(const FoTensor& tensor, int slot, Place place) {
    const int format = kLowPrecision ? tensor.slot_formats[slot] : int{FO_FLOATS};
    const void* data = tensor.slots[slot];
    if (format < FO_SIGNED_BYTES) return stored_.Fetch(data, BytesOfSlot(format), place);
    stored_.Fetch(data, 1, place);
    stored_.FetchScale(ScaleOf(tensor, data, place));
  }

  FO_INLINE P Value(const FoTensor& tensor, int slot, Place place) const {
    const void* data = tensor.slots[slot];
    if constexpr (kLowPrecision) {
      const int format = tensor.slot_formats[slot];
      if (format == FO_SIGNED_BYTES) return Decoded<true>(tensor, data, place);
      if (format == FO_UNSIGNED_BYTES) return Decoded<false>(tensor, data, place);
      if (format == FO_HALVES) return stored_.Values(data, FO_BFLOAT16, place);
    }
    return stored_.Values(data, FO_FLOAT32, place);
  }

 private:
  static FO_INLINE const uint8_t* ScaleOf(const FoTensor& tensor, const void* data, Place place) {
    return static_cast<const uint8_t*>(data) + ScaleOffset(tensor, place.offset);
  }

  template <bool kSigned>
  FO_INLINE P Decoded(const FoTensor& tensor, const void* data, Place place) const {
    const uint32_t least = stored_.Scale(ScaleOf(tensor, data, place)) << 23;
    place.count = P::kLanes;  // The codes fill whole blocks, so a tail needs no care.
    return P::MapBits(
        [&](auto byte) FO_LAMBDA { return Byte<kSigned>::Decode(byte, decltype(byte){} + least); },
        stored_.template Bits<uint8_t>(data, place));
  }

  Fetched<P> stored_;
};

template <class P>
FO_INLINE P LoadSlot(const FoTensor& tensor, int slot, Place place) {
  FetchedSlot<P> fetched;
  fetched.Fetch(tensor, slot, place);
  return fetched.Value(tensor, slot, place);
}

template <class P>
FO_INLINE P RandomPack(int64_t element, uint32_t seed, int array) {
  const uint32_t first = RandomCounter(element, seed, array);
  return P::MapBits([&](auto lane) FO_LAMBDA { return RandomBits(lane * kGoldenStep + first); },
                    P::LaneNumbers());
}

// Of a value that `type` holds exactly, so that bfloat16 needs no rounding.
template <class P>
FO_INLINE void StoreExactly(void* data, int type, Place place, P value) {
  if (type != FO_BFLOAT16) return value.Store(data, type, place.offset, place.count);
  P::MapBits([](auto bits) FO_LAMBDA { return bits >> 16; }, value)
      .StoreBits(static_cast<uint16_t*>(data) + place.offset, place.count);
}

template <class P>
FO_INLINE void StoreAccumulator(const FoTensor& tensor, Place place, P value) {
  StoreExactly(tensor.accumulator, tensor.accumulator_type, place, value);
}

template <class P>
FO_INLINE P RoundedPack(P value, int type, P random) {
  return P::MapBits([&](auto bits, auto own) FO_LAMBDA { return RoundedAtRandom(bits, type, own); },
                    value, random);
}

// Stores one pack of a tensor.
template <class P, bool kLowPrecision>
class Storage {
 public:
  FO_INLINE Storage(const FoTensor& tensor, Place place, uint32_t seed)
      : tensor_(tensor), place_(place), seed_(seed) {}

  FO_INLINE void StoreWeight(P w) const {
    if (tensor_.weight_type == FO_FLOAT32) return StoreFloats(tensor_.weight, place_, w);
    if constexpr (kLowPrecision) {
      if (tensor_.master_format == FO_NO_MASTER) {
        const int type = tensor_.weight_type;
        return StoreExactly(tensor_.weight, type, place_, Rounded(w, type, kWeightArray));
      }
    }
    w.Store(tensor_.weight, tensor_.weight_type, place_.offset, place_.count);
    if constexpr (kLowPrecision) {
      if (tensor_.master_format == FO_REMAINDER) {
        return P::MapBits([](auto full, auto half) FO_LAMBDA { return RemainderOf(full, half); }, w,
                          w.RoundedTo(FO_BFLOAT16))
            .StoreBits(static_cast<uint16_t*>(tensor_.master) + place_.offset, place_.count);
      }
    }
    if (tensor_.master) StoreFloats(tensor_.master, place_, w);
  }

  FO_INLINE void StoreSlot(int i, P value) const {
    void* data = tensor_.slots[i];
    if constexpr (kLowPrecision) {
      const int format = tensor_.slot_formats[i];
      if (format == FO_SIGNED_BYTES) return StoreBytes<true>(data, value, i);
      if (format == FO_UNSIGNED_BYTES) return StoreBytes<false>(data, value, i);
      if (format == FO_HALVES) {
        return StoreExactly(data, FO_BFLOAT16, place_, Rounded(value, FO_BFLOAT16, i));
      }
    }
    StoreFloats(data, place_, value);
  }

 private:
  FO_INLINE P Random(int array) const { return RandomPack<P>(place_.offset, seed_, array); }

  FO_INLINE P Rounded(P value, int type, int array) const {
    return RoundedPack(value, type, Random(array));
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
