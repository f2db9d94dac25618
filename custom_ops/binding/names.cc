// Tells Python the order of an op's settings and variables, so that it is written only once.
#include <algorithm>
#include <sstream>

#include "binding/call.h"
#include "rules/registry.h"

namespace fusedopt {
namespace {

using Names = std::vector<std::string>;

Names Split(std::string text) {
  std::replace(text.begin(), text.end(), ',', ' ');
  std::istringstream words(text);
  Names names;
  for (std::string word; words >> word;) names.push_back(word);
  return names;
}

const char* Joined(const Names& names) {
  thread_local std::string text;
  text.clear();
  for (const std::string& name : names) text += (text.empty() ? "" : " ") + name;
  return text.c_str();
}

}  // namespace
}  // namespace fusedopt

const char* fo_settings_of(const char* rule) {
  using namespace fusedopt;
  FoRule found;
  if (!rule || fo_find_rule(rule, &found) != 0) return nullptr;
  std::string names = "weight_decay clip_limit l1 l2 ema_momentum ";  // As in FoSetting.
  AllRules::Visit(found.id, [&](auto tag) { names += decltype(tag)::Type::kHyperparameterNames; });
  return Joined(Split(names));
}

const char* fo_variables_of(int64_t stage, const char* rule, int64_t layout_word) {
  using namespace fusedopt;
  if (!rule) return nullptr;
  Attributes attributes{};
  attributes.stage = stage;
  attributes.rule = rule;
  attributes.accumulation_steps = 1;
  attributes.layout = {layout_word};
  if (Compresses(stage)) attributes.keep = {1};
  if (HasCodes(stage)) attributes.keep = {2, 1, 1};
  if (TakesRanges(stage) && stage != FO_MEASURE_SHARDS) attributes.shard_ranges = {0, 1};
  Signature signature;
  if (!signature.Parse(attributes).empty()) return nullptr;

  Names slots{"momentum"}, names;  // With no rule, the one slot is that of kHasMomentum.
  AllRules::Visit(signature.rule().id,
                  [&](auto tag) { slots = Split(decltype(tag)::Type::kSlotNames); });
  const char* const roles[] = {"weight", "master", "", "average", "accumulator", "marks"};
  for (const Signature::Variable& variable : signature.variables()) {
    names.push_back(variable.role == Signature::kSlot ? slots[variable.slot]
                                                      : roles[variable.role]);
  }
  return Joined(names);
}
