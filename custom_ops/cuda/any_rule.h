// A rule that is chosen at run time, among those without a probe.
//
// The general form of a pass, with every type and source of gradient, is most of the code and of
// the time to compile it. It is compiled once, for this rule. The branch is the same for each pack.
// The CPU does without it: there the packs end up on the stack, and a sparse step takes twice as
// long.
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

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    int position = 0;
    (void)((position++ == id_ && (UpdateAs<Rules>(w, g, slots, tensor), true)) || ...);
  }

  friend FO_INLINE int SlotCount(const OneOf& rule) { return rule.slots_; }
  friend FO_INLINE bool OnlyDecaysWeight(const OneOf& rule) { return rule.only_decays_; }

 private:
  template <class Rule>
  FO_INLINE void Become([[maybe_unused]] const FoStep& step, [[maybe_unused]] int64_t index) {
    if constexpr (Rule::kProbing == Probing::kNone) {
      static_assert(sizeof(Rule) <= sizeof(words_));
      const Rule rule = MakeRule<Rule>(step, index);
      memcpy(words_, &rule, sizeof(Rule));
      slots_ = Rule::kSlots;
      only_decays_ = kOnlyDecaysWeight<Rule>;
    }
  }

  template <class Rule, class V>
  FO_INLINE void UpdateAs([[maybe_unused]] V& w, [[maybe_unused]] V g, [[maybe_unused]] V* slots,
                          [[maybe_unused]] PerTensor tensor) const {
    if constexpr (Rule::kProbing == Probing::kNone) {
      union Copy {
        FO_INLINE Copy() {}
        Rule rule;
      } copy;
      memcpy(static_cast<void*>(&copy.rule), words_, sizeof(Rule));
      copy.rule.Update(w, g, slots, tensor);
    }
  }

  // Words and not a union of the rules, which compilers do not keep in registers.
  float words_[8] = {};
  int id_, slots_ = 0;
  bool only_decays_ = false;
};

using AnyRule = OneOf<AllRules>;

template <>
FO_INLINE AnyRule MakeRule<AnyRule>(const FoStep& step, int64_t index) {
  return AnyRule(step, index);
}

// The pass to compile in the place of `Pass`, for the general form. It has the narrow formats.
template <class Pass>
struct General {
  using Type = Pass;
};
template <class Rule>
struct General<Probe<Rule>> {
  using Type = Probe<Rule, true>;
};
template <class Rule>
struct General<Apply<Rule>> {
  using Type = Apply<std::conditional_t<Rule::kProbing == Probing::kNone, AnyRule, Rule>, true>;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_CUDA_ANY_RULE_H_
