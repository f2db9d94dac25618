// SGD with momentum as PyTorch has it: the slot sums gradients, and the learning rate comes after.
#ifndef FUSEDOPT_RULES_HEAVY_BALL_H_
#define FUSEDOPT_RULES_HEAVY_BALL_H_

#include "rules/rule.h"

namespace fusedopt {

struct HeavyBall {
  static constexpr const char* kName = "heavy_ball";
  FO_NAME_SLOTS("momentum");
  FO_NAME_HYPERPARAMETERS(momentum, nesterov);
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE HeavyBall(const Hyperparameters& hyper, float learning_rate, int64_t)
      : rate(learning_rate), momentum(hyper.momentum), nesterov(hyper.nesterov != 0) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    w = Decayed(w, tensor.decay, rate) - Advance(g, slots[0]) * rate;
  }

  template <class V>
  FO_INLINE V Advance(V g, V& velocity) const {
    velocity = velocity * momentum + g;
    return nesterov ? g + velocity * momentum : velocity;
  }

  float rate, momentum;
  bool nesterov;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_HEAVY_BALL_H_
