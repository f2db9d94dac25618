// Adadelta: scales a step by the ratio of two running root mean squares.
#ifndef FUSEDOPT_RULES_ADADELTA_H_
#define FUSEDOPT_RULES_ADADELTA_H_

#include "rules/rule.h"

namespace fusedopt {

struct Adadelta {
  static constexpr const char* kName = "adadelta";
  FO_NAME_SLOTS("accumulated_grad accumulated_delta_var");
  FO_NAME_HYPERPARAMETERS(rho, epsilon);
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE Adadelta(const Hyperparameters& hyper, float learning_rate, int64_t)
      : rate(learning_rate), rho(hyper.rho), share(1 - hyper.rho), epsilon(hyper.epsilon) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    slots[0] = slots[0] * rho + g * g * share;
    const V step = Sqrt(slots[1] + epsilon) * g / Sqrt(slots[0] + epsilon);
    slots[1] = slots[1] * rho + step * step * share;
    w = Decayed(w, tensor.decay, rate) - step * rate;
  }

  float rate, rho, share, epsilon;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_ADADELTA_H_
