// What the backends share of FO_SELECT and FO_SCATTER. Each has its own search for the largest.
#ifndef FUSEDOPT_STEP_COMPRESSION_H_
#define FUSEDOPT_STEP_COMPRESSION_H_

#include "rules/dgc.h"
#include "step/stages.h"

namespace fusedopt {

// Ordered as the absolute values are, with NaN last.
FO_INLINE uint32_t Magnitude(float value) { return BitCast<uint32_t>(value) & 0x7fffffff; }

FO_INLINE uint64_t MakeEntry(int64_t index, float value) {
  return static_cast<uint64_t>(index) << 32 | BitCast<uint32_t>(value);
}
FO_INLINE int64_t IndexOf(uint64_t entry) { return entry >> 32; }
FO_INLINE float ValueOf(uint64_t entry) { return BitCast<float>(static_cast<uint32_t>(entry)); }

FO_INLINE float* Residual(const FoTensor& tensor) {
  return static_cast<float*>(tensor.slots[MomentumCorrection::kResidual]);
}

FO_INLINE bool TakesPart(const FoStep& step, int64_t index) {
  const Sums sums{step.given_square_sum ? *step.given_square_sum : 0, 0, 0, 0};
  return ClosesWindow(step) && IsActive(step, index) && !IsSkipped(step, sums);
}

FO_INLINE void MarkAsSent(const FoStep& step, const FoTensor& tensor, int64_t element) {
  Residual(tensor)[element] = 0;
  if (HyperparametersOf<MomentumCorrection>(step).momentum_masking == 0) return;
  void* velocity = tensor.slots[MomentumCorrection::kVelocity];
  const int format = tensor.slot_formats[MomentumCorrection::kVelocity];
  if (format == FO_FLOATS) {
    static_cast<float*>(velocity)[element] = 0;
  } else if (format == FO_HALVES) {
    static_cast<uint16_t*>(velocity)[element] = 0;
  } else {
    static_cast<uint8_t*>(velocity)[element] = 0;
  }
}

FO_INLINE void SubtractFromWeight(const FoTensor& tensor, int64_t element, float amount,
                                  uint32_t seed) {
  if (tensor.weight_type == FO_FLOAT32) {
    static_cast<float*>(tensor.weight)[element] -= amount;
    return;
  }
  const auto narrow = [&](float value) FO_LAMBDA {
    return tensor.weight_type == FO_FLOAT16 ? NarrowFloat16(value) : NarrowBfloat16(value);
  };
  uint16_t& stored = static_cast<uint16_t*>(tensor.weight)[element];
  const float weight = LoadScalar(tensor.weight, tensor.weight_type, element);
  const auto moved = [&](float master) FO_LAMBDA {
    return (narrow(master) == stored ? master : weight) - amount;
  };
  if (tensor.master_format == FO_WHOLE_MASTER) {
    float& master = static_cast<float*>(tensor.master)[element];
    stored = narrow(master = moved(master));
  } else if (tensor.master_format == FO_REMAINDER) {
    uint16_t& remainder = static_cast<uint16_t*>(tensor.master)[element];
    const float master =
        moved(AsFloats(WithRemainder<uint32_t>(uint32_t{stored} << 16, remainder)));
    stored = narrow(master);
    remainder = RemainderOf<uint32_t>(BitCast<uint32_t>(master), uint32_t{stored} << 16);
  } else {
    const uint32_t random = RandomBits(RandomCounter(element, seed, kWeightArray));
    const uint32_t bits = BitCast<uint32_t>(weight - amount);
    stored = narrow(AsFloats(RoundedAtRandom(bits, tensor.weight_type, random)));
  }
}

// Applies one replica's entries to the elements of `share`. Whoever owns an element takes the
// replicas in order, so the result depends on neither the shares nor the device.
FO_INLINE void ScatterReplica(const FoStep& step, const FoTensor& tensor, int64_t index,
                              int64_t first_entry, int64_t replica, Share share) {
  if (IsFrozen(step, index)) return;
  const uint64_t* entries = step.packed + replica * step.packed_entries + first_entry;
  int64_t low = 0, high = tensor.entries;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (IndexOf(entries[middle]) < share.begin) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const float rate = LearningRate(step, index) / *step.divisor;
  const uint32_t seed = SeedOf(step, tensor);
  for (int64_t i = low + share.thread; i < tensor.entries; i += share.threads) {
    const int64_t element = IndexOf(entries[i]);
    if (element < share.begin || element >= share.end) break;
    SubtractFromWeight(tensor, element, ValueOf(entries[i]) * rate, seed);
  }
}

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_COMPRESSION_H_
