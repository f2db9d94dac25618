// The AdamW of Keras's Muon, for the variables that are not matrices. direction.h has the matrices.
#ifndef FUSEDOPT_RULES_MUON_H_
#define FUSEDOPT_RULES_MUON_H_

#include "rules/adam.h"

namespace fusedopt {

// For the variables that Muon leaves to AdamW. The ratio scales their step, and not their decay.
struct MuonAdamW : Adam<false> {
  static constexpr const char* kName = "muon_adamw";
  FO_NAME_HYPERPARAMETERS(adam_beta_1, adam_beta_2, epsilon, adam_lr_ratio);

  FO_INLINE MuonAdamW(const Hyperparameters& hyper, float learning_rate, int64_t t)
      : Adam({hyper.adam_beta_1, hyper.adam_beta_2, hyper.epsilon},
             learning_rate * hyper.adam_lr_ratio, t) {
    rate = learning_rate;
  }
};

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_MUON_H_
