// LARS: SGD with momentum, scaled by a trust ratio for each tensor.
#ifndef FUSEDOPT_RULES_LARS_H_
#define FUSEDOPT_RULES_LARS_H_

#include "rules/rule.h"

namespace fusedopt {

struct Lars {
  static constexpr const char* kName = "lars";
  FO_NAME_SLOTS("momentum");
  FO_NAME_HYPERPARAMETERS(momentum, trust_coefficient, epsilon, nesterov);
  static constexpr Probing kProbing = Probing::kReadOnly;

  FO_INLINE Lars(const Hyperparameters& hyper, float learning_rate, int64_t)
      : rate(learning_rate),
        momentum(hyper.momentum),
        coefficient(hyper.trust_coefficient),
        epsilon(hyper.epsilon),
        nesterov(hyper.nesterov != 0) {}

  template <class V>
  FO_INLINE Probed<V> Probe(V w, V g, V*, float) const {
    return {w, g};
  }

  FO_INLINE double Trust(Norms norms, float decay) const {
    if (!norms.GiveRatio()) return 1;
    return coefficient * norms.weight / (norms.direction + decay * norms.weight + epsilon);
  }

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    const V step = (g + w * tensor.decay) * (tensor.trust * rate);
    slots[0] = slots[0] * momentum + step;
    w = w - (nesterov ? step + slots[0] * momentum : slots[0]);
  }

  float rate, momentum, coefficient, epsilon;
  bool nesterov;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_LARS_H_
