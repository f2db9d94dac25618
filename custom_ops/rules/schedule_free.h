// Schedule-free AdamW: averages its iterates, and so needs no learning rate schedule.
#ifndef FUSEDOPT_RULES_SCHEDULE_FREE_H_
#define FUSEDOPT_RULES_SCHEDULE_FREE_H_

#include "rules/power.h"
#include "rules/rule.h"

namespace fusedopt {

// The weight is y = (1 - beta_1) z + beta_1 x, where z takes the steps and x is a mean of all z.
// The slot that Keras calls the momentum is z. With x written out of the update, nothing is divided
// by beta_1. Python keeps `share`, this z's part in the mean, and `averaged`, which is 1 while the
// weight holds x.
struct ScheduleFreeAdamW {
  static constexpr const char* kName = "schedule_free_adamw";
  FO_NAME_SLOTS("momentum velocity");
  FO_NAME_HYPERPARAMETERS(beta_1, beta_2, epsilon, warmup_steps, share, averaged);
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE ScheduleFreeAdamW(const Hyperparameters& hyper, float learning_rate, int64_t t)
      : rate(t < hyper.warmup_steps ? t / hyper.warmup_steps * learning_rate : learning_rate),
        rate_2(1 - hyper.beta_2),
        epsilon(hyper.epsilon),
        unbias_2(1 / BiasCorrection(rate_2, t)),
        share(hyper.share),
        of_step(1 - hyper.beta_1 + hyper.beta_1 * hyper.share),
        to_training(hyper.averaged * (1 - hyper.beta_1)),
        is_first(t == 1) {}

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    // z starts at the weight, which may have got its value after the build.
    const V z = is_first ? w : IfEqual(slots[0] * slots[0] + slots[1], V(0.0f), w, slots[0]);
    const V y = w + (z - w) * to_training;
    slots[1] = slots[1] + (g * g - slots[1]) * rate_2;
    const V step = (g / (Sqrt(slots[1] * unbias_2) + epsilon) + y * tensor.decay) * rate;
    slots[0] = z - step;
    w = y + ((z - y) * share - step * of_step);
  }

  float rate, rate_2, epsilon, unbias_2, share, of_step, to_training;
  bool is_first;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_SCHEDULE_FREE_H_
