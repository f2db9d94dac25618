// Nadam: Adam with Nesterov momentum.
#ifndef FUSEDOPT_RULES_NADAM_H_
#define FUSEDOPT_RULES_NADAM_H_

#include "rules/adam.h"

namespace fusedopt {

// `momentum_product` is that of the earlier updates' momenta. Python keeps it, and advances it.
struct Nadam {
  static constexpr const char* kName = "nadam";
  FO_NAME_SLOTS("momentum velocity");
  FO_NAME_HYPERPARAMETERS(beta_1, beta_2, epsilon, momentum_product);
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE Nadam(const Hyperparameters& hyper, float learning_rate, int64_t t)
      : rate(learning_rate),
        rate_1(1 - hyper.beta_1),
        rate_2(1 - hyper.beta_2),
        epsilon(hyper.epsilon),
        unbias_2(1 / BiasCorrection(rate_2, t)) {
    const double warming = 0.5 * WholePower(0.96, t);
    const double present = hyper.beta_1 * (1 - warming), next = hyper.beta_1 * (1 - warming * 0.96);
    const double product = hyper.momentum_product * present;
    of_momentum = rate * next / (1 - product * next);
    of_gradient = rate * (1 - present) / (1 - product);
  }

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    AdvanceMoments(g, slots, rate_1, rate_2);
    const V ahead = slots[0] * of_momentum + g * of_gradient;
    w = Decayed(w, tensor.decay, rate) - ahead / (Sqrt(slots[1] * unbias_2) + epsilon);
  }

  float rate, rate_1, rate_2, epsilon, unbias_2, of_momentum, of_gradient;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_NADAM_H_
