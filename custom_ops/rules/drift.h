// Ends a round of local updates: the weight returns to its anchor, and what the replica has moved
// alone goes into the error feedback (the slot "residual").
#ifndef FUSEDOPT_RULES_DRIFT_H_
#define FUSEDOPT_RULES_DRIFT_H_

#include "rules/rule.h"

namespace fusedopt {

struct Drift {
  static constexpr const char* kName = "drift";
  FO_NAME_SLOTS("anchor residual");
  FO_NO_HYPERPARAMETERS;
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE Drift(const Hyperparameters&, float, int64_t) {}

  template <class V>
  FO_INLINE void Update(V& w, V, V* slots, PerTensor) const {
    slots[1] = slots[1] + (slots[0] - w);
    w = slots[0];
  }
};

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_DRIFT_H_
