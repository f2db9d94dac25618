// Adamax: Adam with a decaying maximum in the place of the second moment.
#ifndef FUSEDOPT_RULES_ADAMAX_H_
#define FUSEDOPT_RULES_ADAMAX_H_

#include "rules/rule.h"

namespace fusedopt {

struct Adamax {
  static constexpr const char* kName = "adamax";
  FO_NAME_SLOTS("momentum norm");
  FO_NAME_HYPERPARAMETERS(beta_1, beta_2, epsilon);
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE Adamax(const Hyperparameters& hyper, float learning_rate, int64_t t)
      : rate(learning_rate),
        rate_1(1 - hyper.beta_1),
        beta_2(hyper.beta_2),
        epsilon(hyper.epsilon),
        alpha(learning_rate / BiasCorrection(rate_1, t)) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    slots[0] = slots[0] + (g - slots[0]) * rate_1;
    slots[1] = Max(slots[1] * beta_2, Max(g, 0.0f - g));
    w = Decayed(w, tensor.decay, rate) - slots[0] * alpha / (slots[1] + epsilon);
  }

  float rate, rate_1, beta_2, epsilon, alpha;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_ADAMAX_H_
