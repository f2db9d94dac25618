// The list of rules. A rule added here reaches every backend.
#ifndef FUSEDOPT_RULES_REGISTRY_H_
#define FUSEDOPT_RULES_REGISTRY_H_

#include "rules/adadelta.h"
#include "rules/adafactor.h"
#include "rules/adagrad.h"
#include "rules/adam.h"
#include "rules/adamax.h"
#include "rules/dgc.h"
#include "rules/direction.h"
#include "rules/drift.h"
#include "rules/ftrl.h"
#include "rules/heavy_ball.h"
#include "rules/lamb.h"
#include "rules/lars.h"
#include "rules/lion.h"
#include "rules/muon.h"
#include "rules/nadam.h"
#include "rules/rmsprop.h"
#include "rules/schedule_free.h"
#include "rules/sgd.h"

namespace fusedopt {

template <class Rule>
struct RuleTag {
  using Type = Rule;
};

template <class... Rules>
struct RuleList {
  static constexpr int kCount = sizeof...(Rules);

  // Calls visit(RuleTag<Rule>{}) for the rule at position `id`, if there is one. Host only.
  template <class Visitor>
  __attribute__((always_inline)) static inline void Visit(int id, Visitor visit) {
    int position = 0;
    ((position++ == id ? visit(RuleTag<Rules>{}) : void()), ...);
  }
};

using AllRules =
    RuleList<Sgd, Momentum, Adam<false>, Adam<true>, Lamb, Lars, HeavyBall, MomentumCorrection,
             Lion, Rmsprop<false, false>, Rmsprop<true, false>, Rmsprop<false, true>,
             Rmsprop<true, true>, Adadelta, Adagrad, Adamax, Ftrl, Nadam, ScheduleFreeAdamW,
             MuonAdamW, Adafactor<false>, Adafactor<true>, Drift, Direction>;

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_REGISTRY_H_
