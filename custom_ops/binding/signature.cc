// Checks an op's attributes, and works out which inputs and variables they call for.
#include <utility>

#include "binding/call.h"
#include "rules/registry.h"
#include "step/compression.h"
#include "step/quantization.h"

namespace fusedopt {

std::string Signature::Parse(Attributes attributes) {
  attributes_ = std::move(attributes);
  if (attributes_.stage < FO_ACCUMULATE || attributes_.stage > kAdvance) {
    return "unknown stage";
  }
  if (std::string problem = ParseRule(); !problem.empty()) return problem;
  if (attributes_.clip < FO_CLIP_NONE || attributes_.clip > FO_CLIP_GLOBAL_NORM) {
    return "unknown clip";
  }
  if (attributes_.accumulation_steps < 1) return "window must be at least 1";
  if (attributes_.ema_overwrite_frequency < 0) {
    return "ema_overwrite_frequency must not be negative";
  }
  if (attributes_.waits < 0 || attributes_.waits > INT32_MAX) {
    return "waits must be a number of inputs";
  }
  input_count_ += attributes_.waits;
  if (!attributes_.names.empty() && attributes_.names.size() != attributes_.layout.size()) {
    return "names must be empty or as long as layout";
  }
  for (size_t tensor = 0; tensor < attributes_.layout.size(); ++tensor) {
    const std::string problem = AddTensor(tensor);
    if (!problem.empty()) return Describe(tensor, problem);
  }
  std::string problem = CheckOffsets();
  if (problem.empty()) problem = ParseShardRanges();
  return problem.empty() ? ParseKeep() : problem;
}

std::string Signature::ParseRule() {
  const std::string& name = attributes_.rule;
  if (fo_find_rule(name.c_str(), &rule_) != 0) return "unknown rule '" + name + "'";
  if (Packs(attributes_.stage) && !name.empty()) {
    return "this op runs no rule, so rule must be empty, but is '" + name + "'";
  }
  if (RunsRule(attributes_.stage) && rule_.id == FO_NO_RULE) return "this op needs a rule";
  bool returns_last_slot = false;
  AllRules::Visit(rule_.id, [&](auto tag) {
    using Rule = typename decltype(tag)::Type;
    is_factored_ = Rule::kProbing == Probing::kAfterFactors;
    can_be_lazy_ = kCanBeLazy<Rule>;
    low_precision_slots_ = kLowPrecisionSlots<Rule>;
    returns_last_slot = kReturnsLastSlot<Rule>;
  });
  if (returns_last_slot != (attributes_.stage == kAdvance)) {
    return "this op cannot run the rule '" + name + "'";
  }
  return "";
}

std::string Signature::CheckOffsets() const {
  if (!attributes_.offsets.empty() && attributes_.offsets.size() != variables_.size()) {
    return "offsets must be empty or have an entry for each variable";
  }
  // Only its shard range tells a weight's size, if its buffer does not.
  const bool has_ranges = !attributes_.shard_ranges.empty() && attributes_.stage != kAdvance;
  for (const Variable& variable : variables_) {
    const bool may_have_offset = variable.role == kWeight ? has_ranges : variable.role != kMarks;
    if (variable.offset < -1 || (variable.offset >= 0 && !may_have_offset)) {
      return Describe(variable.tensor, "it has an offset that it cannot have");
    }
  }
  return "";
}

std::string Signature::ParseShardRanges() {
  if (!TakesRanges(attributes_.stage)) {
    return attributes_.shard_ranges.empty() ? "" : "this op takes no spans";
  }
  if (is_factored()) return "a factored rule takes no shards";
  // Without ranges it measures whole tensors, whatever their gradients' source.
  if (attributes_.stage == FO_MEASURE_SHARDS && attributes_.shard_ranges.empty()) return "";
  if (attributes_.shard_ranges.size() != 2 * attributes_.layout.size()) {
    return "spans must be twice as long as layout";
  }
  if (Packs(attributes_.stage)) return "";
  if (attributes_.stage == kAdvance) return ParseSizes();
  for (size_t tensor = 0; tensor < attributes_.layout.size(); ++tensor) {
    if ((attributes_.layout[tensor] & (kSourceMask | kHasAverage | kHasMarks)) != FO_DENSE) {
      return Describe(tensor, "its layout must have a dense gradient, and no average or marks");
    }
  }
  input_count_ += attributes_.stage != FO_MEASURE_SHARDS;
  return "";
}

std::string Signature::ParseSizes() {
  for (size_t tensor = 0; tensor < attributes_.layout.size(); ++tensor) {
    const int64_t word = attributes_.layout[tensor];
    const int64_t size = attributes_.shard_ranges[2 * tensor + 1];
    if (attributes_.shard_ranges[2 * tensor] != 0 || size < 0 || size > int64_t{1} << 40) {
      return Describe(tensor, "its shard range must be all of it");
    }
    // Either would make the kernel write the weight.
    const bool decays_or_averages = word & (FO_DECAYED << kFlagShift | kHasAverage);
    if ((word & kSourceMask) == FO_ABSENT || decays_or_averages) {
      return Describe(tensor, "its layout must have a gradient, and no decay or average");
    }
    values_ += size;
  }
  return "";
}

std::string Signature::ParseKeep() {
  if (!Packs(attributes_.stage)) return attributes_.keep.empty() ? "" : "this op takes no keep";
  if (attributes_.keep.size() !=
      attributes_.layout.size() * (HasCodes(attributes_.stage) ? 3 : 1)) {
    return "keep must be as long as layout, or for codes three times";
  }
  for (size_t tensor = 0; tensor < attributes_.layout.size(); ++tensor) {
    const int64_t begin = attributes_.shard_ranges[2 * tensor];
    const int64_t end = attributes_.shard_ranges[2 * tensor + 1];
    if (begin < 0 || end < begin || end > int64_t{1} << 40) {
      return Describe(tensor, "its shard range does not lie within it");
    }
    const std::string problem = HasCodes(attributes_.stage) ? ParseCodes(tensor, begin, end)
                                                            : ParseTopK(tensor, end - begin);
    if (!problem.empty()) return Describe(tensor, problem);
  }
  input_count_ += !ReturnsWords(attributes_.stage);
  return "";
}

std::string Signature::ParseTopK(int64_t tensor, int64_t size) {
  const int64_t keep = attributes_.keep[tensor];
  const int64_t word = attributes_.layout[tensor];
  if ((word & kSourceMask) != FO_ZERO) return "its layout must have no gradient";
  const bool has_other_state =
      (word & (kHasMaster | kHasAverage | kHasMarks)) || MasterFormatIn(word) != FO_WHOLE_MASTER;
  if (attributes_.stage == FO_SELECT && has_other_state) {
    return "its layout must have only error feedback, and perhaps a momentum";
  }
  if (size > UINT32_MAX) return "only tensors of fewer than 2^32 elements can be compressed";
  if (keep < 0 || keep > size) return "its keep must be between 0 and its size";
  packed_words_ += WordsOfTopK(size, keep);
  return "";
}

std::string Signature::ParseCodes(int64_t tensor, int64_t begin, int64_t end) {
  const int64_t* const keep = &attributes_.keep[3 * tensor];
  const int64_t bits = keep[0], rows = keep[1], columns = keep[2];
  const int64_t word = attributes_.layout[tensor] & UINT32_MAX;
  if (word != FO_ZERO && (word != FO_DENSE || attributes_.stage != FO_QUANTIZE)) {
    return "its layout must have only error feedback, and to quantize perhaps a dense gradient";
  }
  if (bits != 2 && bits != 4 && bits != 8) return "its codes must have 2, 4 or 8 bits";
  if (rows < 1 || columns < 1 || rows > (int64_t{1} << 36) / columns) {
    return "its rows and columns must make 1 to 2^36 elements";
  }
  const Tiles tiles(rows, columns, bits);
  if (end > tiles.count) return "its shard range does not lie within it";
  packed_words_ += (end - begin) * tiles.words();
  values_ += PaddedValues(rows * columns);
  return "";
}

Buffer Signature::Result() const {
  if (ReturnsWords(attributes_.stage)) return {nullptr, FO_FLOAT32, {packed_words_}};
  if (ReturnsFloats(attributes_.stage)) return {nullptr, FO_FLOAT32, {values_}};
  const int64_t tensors = attributes_.layout.size();
  if (ReturnsSums(attributes_.stage)) return {nullptr, FO_FLOAT64, {tensors, 2}};
  return {nullptr, FO_FLOAT64, {}};
}

std::string Signature::AddTensor(int64_t tensor) {
  const int64_t word = attributes_.layout[tensor];
  const int64_t source = word & kSourceMask;
  if (word < 0 || (word & UINT32_MAX) >= kLayoutEnd || source > FO_ACCUMULATED) {
    return "unknown layout";
  }
  if (std::string problem = CheckFormats(word); !problem.empty()) return problem;
  const bool accumulates = attributes_.stage == FO_ACCUMULATE;
  const bool updates = Updates(attributes_.stage);
  if (accumulates && (source == FO_ABSENT || source == FO_ACCUMULATED)) {
    return "its layout has no gradient to accumulate";
  }
  const bool knows_rows = source == FO_SPARSE || (source == FO_ACCUMULATED && (word & kHasMarks));
  if (((word >> kFlagShift) & FO_LAZY) && !knows_rows) {
    return "its layout is lazy, with neither rows nor marks";
  }
  if (((word >> kFlagShift) & FO_LAZY) && !can_be_lazy_) {
    return "its layout is lazy, which the rule '" + attributes_.rule + "' cannot be";
  }
  if ((word & kHasMomentum) && attributes_.stage != FO_SELECT) {
    return "its layout has a momentum to mask, which only FusedOptSelect takes";
  }

  const auto add = [&](Role role, bool written, int slot = 0) {
    AddVariable(tensor, role, slot, written);
  };
  const int64_t stage = attributes_.stage;
  const bool moves_weight =
      stage == FO_UPDATE || stage == FO_SCATTER || stage == FO_APPLY_SHARDS || ReturnsWords(stage);
  const int rule_slots = RunsRule(stage) && source != FO_ABSENT ? rule_.slots : 0;
  const int slots = word & kHasMomentum ? 1 : rule_slots - (stage == kAdvance);
  add(kWeight, moves_weight);
  if (word & kHasMaster) add(kMaster, moves_weight);
  for (int slot = 0; slot < slots; ++slot) add(kSlot, true, slot);
  if (word & kHasAverage) add(kAverage, updates);
  if (accumulates || source == FO_ACCUMULATED) add(kAccumulator, accumulates || updates);
  if (word & kHasMarks) add(kMarks, accumulates || updates);
  input_count_ += source == FO_SPARSE ? 2 : source == FO_DENSE ? 1 : 0;
  return "";
}

std::string Signature::CheckFormats(int64_t word) const {
  const int master = MasterFormatIn(word);
  if (master > FO_NO_MASTER ||
      (master != FO_WHOLE_MASTER && (master == FO_REMAINDER) != bool(word & kHasMaster))) {
    return "its layout has a master in no known format";
  }
  for (int slot = 0; slot < FO_MAX_SLOTS; ++slot) {
    const int format = SlotFormatIn(word, slot);
    const bool is_bytes = format >= FO_SIGNED_BYTES;
    if (is_bytes && ((word >> kFlagShift) & FO_LAZY)) return "its layout is lazy, with 8-bit slots";
    const bool needs_floats = slot >= low_precision_slots_ && slot < rule_.slots;
    if ((format != FO_FLOATS && needs_floats) || (is_bytes && is_factored())) {
      return "its layout has a slot in a format that the rule cannot use";
    }
  }
  return "";
}

void Signature::AddVariable(int64_t tensor, Role role, int slot, bool written) {
  const int64_t word = attributes_.layout[tensor];
  const int format = role == kSlot     ? SlotFormatIn(word, slot)
                     : role == kMaster ? MasterFormatIn(word)
                                       : 0;
  const auto& offsets = attributes_.offsets;
  const int64_t offset = variables_.size() < offsets.size() ? offsets[variables_.size()] : -1;
  std::optional<int64_t> unshared;
  std::optional<int64_t>& handle = offset < 0 ? unshared : flat_buffers_[role][slot][format];
  if (!handle) {
    handle = handles_.size();
    handles_.push_back({tensor, written});  // Whether a role is written depends on the stage alone.
  }
  variables_.push_back({tensor, role, slot, format, *handle, offset});
}

std::string Signature::CheckCounts(size_t inputs, size_t handles) const {
  if (inputs == input_count_ && handles == handles_.size()) return "";
  return "the layout needs " + std::to_string(input_count_) + " inputs and " +
         std::to_string(handles_.size()) + " variables, but got " + std::to_string(inputs) +
         " and " + std::to_string(handles);
}

std::string Signature::Describe(int64_t tensor, const std::string& problem) const {
  if (tensor < 0) return problem;
  const auto& names = attributes_.names;
  return "Variable " + (names.empty() ? std::to_string(tensor) : "'" + names[tensor] + "'") + ": " +
         problem;
}

}  // namespace fusedopt
