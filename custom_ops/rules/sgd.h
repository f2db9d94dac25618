// SGD, plain and with Keras's momentum, whose slot includes the learning rate.
#ifndef FUSEDOPT_RULES_SGD_H_
#define FUSEDOPT_RULES_SGD_H_

#include "rules/rule.h"

namespace fusedopt {

struct Sgd {
  static constexpr const char* kName = "sgd";
  FO_NAME_SLOTS("");
  FO_NO_HYPERPARAMETERS;
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE Sgd(const Hyperparameters&, float learning_rate, int64_t) : rate(learning_rate) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V*, PerTensor tensor) const {
    w = Decayed(w, tensor.decay, rate) - g * rate;
  }

  float rate;
};

struct Momentum {
  static constexpr const char* kName = "momentum";
  FO_NAME_SLOTS("momentum");
  FO_NAME_HYPERPARAMETERS(momentum, nesterov);
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE Momentum(const Hyperparameters& hyper, float learning_rate, int64_t)
      : rate(learning_rate), momentum(hyper.momentum), nesterov(hyper.nesterov != 0) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    const V step = g * rate;
    slots[0] = slots[0] * momentum - step;
    w = Decayed(w, tensor.decay, rate) + (nesterov ? slots[0] * momentum - step : slots[0]);
  }

  float rate, momentum;
  bool nesterov;
};

template <>
inline constexpr bool kIsCommon<Momentum> = true;

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_SGD_H_
