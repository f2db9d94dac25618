// A rule that is chosen at run time.
//
// One kernel makes it for each tensor, whatever the rule, and the later kernels take it as their
// own. It also serves the general form of Apply for all rules without a probe, as that form is most
// of the code and of the time to compile it. The CPU does without it: there the packs end up on the
// stack, and a sparse step takes twice as long.
#ifndef FUSEDOPT_CUDA_ANY_RULE_H_
#define FUSEDOPT_CUDA_ANY_RULE_H_

#include <type_traits>

#include "rules/registry.h"
#include "step/passes.h"

namespace fusedopt {

template <class List>
class OneOf;

template <class... Rules>
class OneOf<RuleList<Rules...>> {
 public:
  static constexpr int kSlots = FO_MAX_SLOTS;
  static constexpr Probing kProbing = Probing::kNone;

  FO_INLINE OneOf(const FoStep& step, int64_t index) : id_(step.rule) {
    int position = 0;
    (void)((position++ == id_ && (Become<Rules>(step, index), true)) || ...);
  }

  // `Rule` is the step's own, or this class.
  template <class Rule>
  FO_INLINE Rule As() const {
    if constexpr (std::is_same_v<Rule, OneOf>) {
      return *this;
    } else {
      union Copy {
        FO_INLINE Copy() {}
        Rule rule;
      } copy;
      memcpy(static_cast<void*>(&copy.rule), words_, sizeof(Rule));
      return copy.rule;
    }
  }

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    int position = 0;
    (void)((position++ == id_ && (UpdateAs<Rules>(w, g, slots, tensor), true)) || ...);
  }

  friend FO_INLINE int SlotCount(const OneOf& rule) { return rule.slots_; }
  friend FO_INLINE bool OnlyDecaysWeight(const OneOf& rule) { return rule.only_decays_; }

 private:
  template <class Rule>
  FO_INLINE void Become(const FoStep& step, int64_t index) {
    static_assert(sizeof(Rule) <= sizeof(words_));
    const Rule rule = MakeRule<Rule>(step, index);
    memcpy(words_, &rule, sizeof(Rule));
    slots_ = Rule::kSlots;
    only_decays_ = kOnlyDecaysWeight<Rule>;
  }

  template <class Rule, class V>
  FO_INLINE void UpdateAs([[maybe_unused]] V& w, [[maybe_unused]] V g, [[maybe_unused]] V* slots,
                          [[maybe_unused]] PerTensor tensor) const {
    if constexpr (Rule::kProbing == Probing::kNone) As<Rule>().Update(w, g, slots, tensor);
  }

  // Words and not a union of the rules, which compilers do not keep in registers.
  float words_[8] = {};
  int id_, slots_ = 0;
  bool only_decays_ = false;
};

using AnyRule = OneOf<AllRules>;

// The pass to compile in the place of `Pass`, for the general form.
template <class Pass>
struct WithAnyRule {
  using Type = Pass;
};
template <class Rule>
struct WithAnyRule<Apply<Rule, true>> {
  using Type = Apply<std::conditional_t<Rule::kProbing == Probing::kNone, AnyRule, Rule>, true>;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_CUDA_ANY_RULE_H_
