// Lion: steps by the sign of a mix of the momentum and the gradient.
#ifndef FUSEDOPT_RULES_LION_H_
#define FUSEDOPT_RULES_LION_H_

#include "rules/rule.h"

namespace fusedopt {

struct Lion {
  static constexpr const char* kName = "lion";
  FO_NAME_SLOTS("momentum");
  FO_NAME_HYPERPARAMETERS(beta_1, beta_2);
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE Lion(const Hyperparameters& hyper, float learning_rate, int64_t)
      : rate(learning_rate),
        beta_1(hyper.beta_1),
        rate_1(1 - hyper.beta_1),
        beta_2(hyper.beta_2),
        rate_2(1 - hyper.beta_2) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    w = Decayed(w, tensor.decay, rate) - Sign(slots[0] * beta_1 + g * rate_1) * rate;
    slots[0] = slots[0] * beta_2 + g * rate_2;
  }

  float rate, beta_1, rate_1, beta_2, rate_2;
};

template <>
inline constexpr bool kIsCommon<Lion> = true;

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_LION_H_
