// Adam and AdamW, with or without AMSGrad.
#ifndef FUSEDOPT_RULES_ADAM_H_
#define FUSEDOPT_RULES_ADAM_H_

#include "rules/rule.h"

namespace fusedopt {

// rate_1 and rate_2 are 1 - beta, which keeps its precision in float32 where 0.999 does not.
template <class V>
FO_INLINE void AdvanceMoments(V g, V* slots, float rate_1, float rate_2) {
  slots[0] = slots[0] + (g - slots[0]) * rate_1;
  slots[1] = slots[1] + (g * g - slots[1]) * rate_2;
}

template <bool kAmsgrad>
struct Adam {
  static constexpr const char* kName = kAmsgrad ? "amsgrad" : "adam";
  FO_NAME_SLOTS(kAmsgrad ? "momentum velocity velocity_hat" : "momentum velocity");
  FO_NAME_HYPERPARAMETERS(beta_1, beta_2, epsilon);
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE Adam(const Hyperparameters& hyper, float learning_rate, int64_t t)
      : rate(learning_rate),
        rate_1(1 - hyper.beta_1),
        rate_2(1 - hyper.beta_2),
        epsilon(hyper.epsilon),
        alpha(learning_rate * sqrt(BiasCorrection(rate_2, t)) / BiasCorrection(rate_1, t)) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    AdvanceMoments(g, slots, rate_1, rate_2);
    if constexpr (kAmsgrad) slots[2] = Max(slots[2], slots[1]);
    w = Decayed(w, tensor.decay, rate) - slots[0] * alpha / (Sqrt(slots[kSlots - 1]) + epsilon);
  }

  float rate, rate_1, rate_2, epsilon, alpha;
};

template <>
inline constexpr bool kIsCommon<Adam<false>> = true;

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_ADAM_H_
