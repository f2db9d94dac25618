// FTRL: follow the regularized leader, with L1 and L2 terms of its own.
#ifndef FUSEDOPT_RULES_FTRL_H_
#define FUSEDOPT_RULES_FTRL_H_

#include "rules/power.h"

namespace fusedopt {

struct Ftrl {
  static constexpr const char* kName = "ftrl";
  FO_NAME_SLOTS("square_sum linear");
  FO_NAME_HYPERPARAMETERS(learning_rate_power, l1_regularization_strength,
                          l2_regularization_strength, l2_shrinkage_regularization_strength, beta);
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE Ftrl(const Hyperparameters& hyper, float learning_rate, int64_t)
      : rate(learning_rate),
        inverse_rate(1 / learning_rate),
        power(-hyper.learning_rate_power),
        l1(hyper.l1_regularization_strength),
        l2(2 * hyper.l2_regularization_strength + hyper.beta / learning_rate),
        shrinkage(2 * hyper.l2_shrinkage_regularization_strength) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    const V earlier = slots[0];
    slots[0] = earlier + g * g;
    V before, after;
    if (power == 0.5f) {
      before = Sqrt(earlier), after = Sqrt(slots[0]);
    } else {
      before = Power(earlier, power), after = Power(slots[0], power);
    }
    if (rate == 0) {
      // The weight is a quotient of the slots. Both grow alike, so that it does not jump later.
      slots[1] = IfEqual(before, V(0.0f), slots[1], slots[1] * (after / before));
      return;
    }
    w = Decayed(w, tensor.decay, rate);
    slots[1] = slots[1] + (g + w * shrinkage - (after - before) * inverse_rate * w);
    const V excess = Clamp(slots[1], l1) - slots[1], quadratic = after * inverse_rate + l2;
    // The divisor is 0 until the first gradient, if the sum of squares starts there.
    w = IfEqual(quadratic, V(0.0f), V(0.0f), excess / quadratic);
  }

  float rate, inverse_rate, power, l1, l2, shrinkage;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_FTRL_H_
