// RMSprop, with or without momentum and centering.
#ifndef FUSEDOPT_RULES_RMSPROP_H_
#define FUSEDOPT_RULES_RMSPROP_H_

#include "rules/rule.h"

namespace fusedopt {

template <bool kMomentum, bool kCentered>
struct Rmsprop {
  static constexpr const char* kName =
      kCentered ? (kMomentum ? "centered_rmsprop_momentum" : "centered_rmsprop")
                : (kMomentum ? "rmsprop_momentum" : "rmsprop");
  FO_NAME_SLOTS(kCentered ? (kMomentum ? "velocity momentum average_gradient"
                                       : "velocity average_gradient")
                          : (kMomentum ? "velocity momentum" : "velocity"));
  FO_NAME_HYPERPARAMETERS(rho, epsilon, momentum);
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE Rmsprop(const Hyperparameters& hyper, float learning_rate, int64_t)
      : rate(learning_rate),
        rho(hyper.rho),
        share(1 - hyper.rho),
        epsilon(hyper.epsilon),
        momentum(hyper.momentum) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    V spread = slots[0] = slots[0] * rho + g * g * share;
    if constexpr (kCentered) {
      const V mean = slots[kSlots - 1] = slots[kSlots - 1] * rho + g * share;
      spread = spread - mean * mean;
    }
    V step = g * rate / Sqrt(spread + epsilon);
    if constexpr (kMomentum) step = slots[1] = slots[1] * momentum + step;
    w = Decayed(w, tensor.decay, rate) - step;
  }

  float rate, rho, share, epsilon, momentum;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_RMSPROP_H_
