// Deep Gradient Compression's momentum correction. The top-k of step/compression.h follows it.
#ifndef FUSEDOPT_RULES_DGC_H_
#define FUSEDOPT_RULES_DGC_H_

#include "rules/heavy_ball.h"

namespace fusedopt {

// Adds HeavyBall's step to the error feedback (the slot "residual"), and not to the weight.
struct MomentumCorrection : HeavyBall {
  static constexpr const char* kName = "dgc";
  FO_NAME_SLOTS("momentum residual");
  FO_NAME_HYPERPARAMETERS(momentum, nesterov);
  static constexpr int kVelocity = 0, kErrorFeedback = 1;

  FO_INLINE MomentumCorrection(const Hyperparameters& hyper, float learning_rate, int64_t t)
      : HeavyBall({hyper.momentum, hyper.nesterov}, learning_rate, t) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    slots[kErrorFeedback] = slots[kErrorFeedback] + Advance(g, slots[kVelocity]);
    w = Decayed(w, tensor.decay, rate);
  }
};

template <>
inline constexpr bool kOnlyDecaysWeight<MomentumCorrection> = true;
// FO_SELECT takes the error feedback as float32.
template <>
inline constexpr int kLowPrecisionSlots<MomentumCorrection> = 1;

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_DGC_H_
