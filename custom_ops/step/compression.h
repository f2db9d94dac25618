// Top-k compression: what the backends share of FO_SELECT and FO_SCATTER. Each has its own search
// for the largest values.
//
// A value and its index are one word: the lower 16 bits of the index, and below them the value in
// bfloat16. A tensor sends these by ascending index. Then, for each segment of FO_SEGMENT elements
// but the first, it sends the number of values before that segment.
#ifndef FUSEDOPT_STEP_COMPRESSION_H_
#define FUSEDOPT_STEP_COMPRESSION_H_

#include "step/stages.h"

namespace fusedopt {

// Ordered as the absolute values are, with NaN last.
FO_INLINE uint32_t Magnitude(float value) { return BitCast<uint32_t>(value) & 0x7fffffff; }

FO_INLINE int64_t WordsOfTopK(int64_t size, int64_t top_k) {
  return top_k > 0 ? top_k + (size - 1) / FO_SEGMENT : 0;
}

FO_INLINE float* ErrorFeedback(const FoTensor& tensor) {
  return static_cast<float*>(tensor.weight);
}

FO_INLINE bool TakesPart(const FoStep& step, int64_t index) {
  const Sums sums{step.given_square_sum ? *step.given_square_sum : 0, 0, 0, 0};
  return IsLastMicroStep(step) && IsActive(step, index) && !IsSkipped(step, sums);
}

// Zero has no bit set in any format, whatever its block's scale.
FO_INLINE void MaskMomentum(const FoTensor& tensor, int64_t element) {
  void* momentum = tensor.slots[0];
  const int format = tensor.slot_formats[0];
  if (format == FO_FLOATS) {
    static_cast<float*>(momentum)[element] = 0;
  } else if (format == FO_HALVES) {
    static_cast<uint16_t*>(momentum)[element] = 0;
  } else {
    static_cast<uint8_t*>(momentum)[element] = 0;
  }
}

// Returns the element's word. What the rounding leaves out stays in the error feedback.
FO_INLINE uint32_t TakeValue(const FoTensor& tensor, int64_t element) {
  const uint16_t value = NarrowBfloat16(ErrorFeedback(tensor)[element]);
  ErrorFeedback(tensor)[element] -= WidenBfloat16(value);
  if (tensor.slots[0]) MaskMomentum(tensor, element);
  return static_cast<uint32_t>(element) << 16 | value;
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

// Applies one replica's values to the elements of `share`. Whoever owns an element takes the
// replicas in order, so the result depends on neither the shares nor the device.
FO_INLINE void ScatterReplica(const FoStep& step, const FoTensor& tensor, int64_t index,
                              int64_t first_word, int64_t replica, Share share) {
  if (IsFrozen(step, index)) return;
  const uint32_t* words = step.packed + replica * step.packed_words + first_word;
  const auto values_before = [&](int64_t element) FO_LAMBDA -> int64_t {
    if (element == 0 || element >= tensor.size) return element == 0 ? 0 : tensor.top_k;
    const int64_t sent = words[tensor.top_k + element / FO_SEGMENT - 1];
    return sent < tensor.top_k ? sent : tensor.top_k;
  };
  const float rate = LearningRate(step, index) / *step.divisor;
  const uint32_t seed = SeedOf(step, tensor);
  for (int64_t base = share.begin / FO_SEGMENT * FO_SEGMENT; base < share.end; base += FO_SEGMENT) {
    const int64_t last = values_before(base + FO_SEGMENT);
    int64_t low = values_before(base), high = base < share.begin ? last : low;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (base + (words[middle] >> 16) < share.begin) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    for (int64_t i = low + share.thread; i < last; i += share.threads) {
      const int64_t element = base + (words[i] >> 16);
      if (element < share.begin || element >= share.end) break;
      SubtractFromWeight(tensor, element, WidenBfloat16(words[i]) * rate, seed);
    }
  }
}

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_COMPRESSION_H_
