// The elementwise start of a rule on matrices, such as Muon. TensorFlow then multiplies the
// direction, and "sgd" applies the result.
#ifndef FUSEDOPT_RULES_DIRECTION_H_
#define FUSEDOPT_RULES_DIRECTION_H_

#include "rules/heavy_ball.h"

namespace fusedopt {

// Writes HeavyBall's step into its second slot, and leaves the weight alone.
struct Direction : HeavyBall {
  static constexpr const char* kName = "direction";
  FO_NAME_SLOTS("momentum direction");
  FO_NAME_HYPERPARAMETERS(momentum, nesterov);

  FO_INLINE Direction(const Hyperparameters& hyper, float learning_rate, int64_t t)
      : HeavyBall({hyper.momentum, hyper.nesterov}, learning_rate, t) {}

  template <class V>
  FO_INLINE void Update(V&, V g, V* slots, PerTensor) const {
    slots[1] = Advance(g, slots[0]);
  }
};

template <>
inline constexpr bool kReturnsLastSlot<Direction> = true;
template <>
inline constexpr bool kOnlyDecaysWeight<Direction> = true;
template <>
inline constexpr int kLowPrecisionSlots<Direction> = 1;
template <>
inline constexpr bool kCanBeLazy<Direction> = false;

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_DIRECTION_H_
