// Adagrad: divides the gradient by the root of the sum of its past squares.
#ifndef FUSEDOPT_RULES_ADAGRAD_H_
#define FUSEDOPT_RULES_ADAGRAD_H_

#include "rules/rule.h"

namespace fusedopt {

struct Adagrad {
  static constexpr const char* kName = "adagrad";
  FO_NAME_SLOTS("square_sum");
  FO_NAME_HYPERPARAMETERS(epsilon);
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE Adagrad(const Hyperparameters& hyper, float learning_rate, int64_t)
      : rate(learning_rate), epsilon(hyper.epsilon) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    slots[0] = slots[0] + g * g;
    w = Decayed(w, tensor.decay, rate) - g * rate / Sqrt(slots[0] + epsilon);
  }

  float rate, epsilon;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_ADAGRAD_H_
