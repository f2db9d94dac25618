// Finds a rule by its name.
#include "rules/registry.h"

#include <cstring>

#include "abi.h"

int fo_find_rule(const char* name, FoRule* rule) {
  if (*name == 0) {
    *rule = {FO_NO_RULE, 0, 0};
    return 0;
  }
  bool found = false;
  for (int id = 0; id < fusedopt::AllRules::kCount; ++id) {
    fusedopt::AllRules::Visit(id, [&](auto tag) {
      using Rule = typename decltype(tag)::Type;
      static_assert(Rule::kSlots <= FO_MAX_SLOTS);
      if (std::strcmp(name, Rule::kName) != 0) return;
      *rule = {id, Rule::kSlots, fusedopt::CountWords(Rule::kHyperparameterNames)};
      found = true;
    });
  }
  return found ? 0 : 1;
}
