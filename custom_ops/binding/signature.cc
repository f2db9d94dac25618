#include <utility>

#include "binding/call.h"
#include "step/compression.h"
#include "step/quantization.h"

namespace fusedopt {

std::string Signature::Parse(Attributes attributes) {
  attributes_ = std::move(attributes);
  const Attributes& given = attributes_;
  if (given.stage < FO_ACCUMULATE || given.stage > FO_DEQUANTIZE) return "unknown stage";
  if (fo_find_rule(given.rule.c_str(), &rule_) != 0) return "unknown rule '" + given.rule + "'";
  if (given.clip < FO_CLIP_NONE || given.clip > FO_CLIP_GLOBAL_NORM) return "unknown clip";
  if (given.window < 1) return "window must be at least 1";
  if (given.ema_overwrite_frequency < 0) return "ema_overwrite_frequency must not be negative";
  if (given.waits < 0 || given.waits > INT32_MAX) return "waits must be a number of inputs";
  input_count_ += given.waits;
  if (!given.names.empty() && given.names.size() != given.layout.size()) {
    return "names must be empty or as long as layout";
  }
  for (size_t tensor = 0; tensor < given.layout.size(); ++tensor) {
    const std::string problem = AddTensor(tensor);
    if (!problem.empty()) return Describe(tensor, problem);
  }
  std::string problem = CheckOffsets();
  if (problem.empty()) problem = ParseSpans();
  return problem.empty() ? ParseKeep() : problem;
}

std::string Signature::CheckOffsets() const {
  if (!attributes_.offsets.empty() && attributes_.offsets.size() != variables_.size()) {
    return "offsets must be empty or have an entry for each variable";
  }
  // Only spans tell a weight's size, if its buffer does not.
  const bool has_spans = TakesPieces(attributes_.stage) || Packs(attributes_.stage);
  for (const Variable& variable : variables_) {
    const bool may_lie_in_arena = variable.role == kWeight ? has_spans : variable.role != kMarks;
    if (variable.offset < -1 || (variable.offset >= 0 && !may_lie_in_arena)) {
      return Describe(variable.tensor, "it has an offset that it cannot have");
    }
  }
  return "";
}

std::string Signature::ParseSpans() {
  const Attributes& given = attributes_;
  if (!TakesPieces(given.stage) && !Packs(given.stage)) {
    return given.spans.empty() ? "" : "this op takes no spans";
  }
  if (is_factored()) return "a factored rule takes no pieces";
  if (given.spans.size() != 2 * given.layout.size()) return "spans must be twice as long as layout";
  if (Packs(given.stage)) return "";
  for (size_t tensor = 0; tensor < given.layout.size(); ++tensor) {
    if ((given.layout[tensor] & (kSourceMask | kHasAverage | kHasMarks)) != FO_DENSE) {
      return Describe(tensor, "its layout must have a dense gradient, and no average or marks");
    }
  }
  input_count_ += given.stage != FO_MEASURE_PIECES;
  return "";
}

std::string Signature::ParseKeep() {
  const Attributes& given = attributes_;
  if (!Packs(given.stage)) return given.keep.empty() ? "" : "this op takes no keep";
  if (Compresses(given.stage) && given.rule != "dgc") return "this op needs the rule 'dgc'";
  if (given.keep.size() != given.layout.size() * (HasCodes(given.stage) ? 3 : 1)) {
    return "keep must be as long as layout, or for codes three times";
  }
  for (size_t tensor = 0; tensor < given.layout.size(); ++tensor) {
    const int64_t begin = given.spans[2 * tensor], end = given.spans[2 * tensor + 1];
    if (begin < 0 || end < begin || end > int64_t{1} << 40) {
      return Describe(tensor, "its span does not lie within it");
    }
    const std::string problem =
        HasCodes(given.stage) ? ParseCodes(tensor, begin, end) : ParseEntries(tensor, end - begin);
    if (!problem.empty()) return Describe(tensor, problem);
  }
  input_count_ += !ReturnsWords(given.stage);
  return "";
}

std::string Signature::ParseEntries(int64_t tensor, int64_t size) {
  const int64_t keep = attributes_.keep[tensor];
  if ((attributes_.layout[tensor] & kSourceMask) != FO_ZERO) {
    return "its layout must have no gradient";
  }
  if (size > UINT32_MAX) return "only tensors of fewer than 2^32 elements can be compressed";
  if (keep < 0 || keep > size) return "its keep must be between 0 and its size";
  packed_words_ += WordsOfEntries(size, keep);
  return "";
}

std::string Signature::ParseCodes(int64_t tensor, int64_t begin, int64_t end) {
  const int64_t* const keep = &attributes_.keep[3 * tensor];
  const int64_t bits = keep[0], rows = keep[1], columns = keep[2];
  const int64_t word = attributes_.layout[tensor] & UINT32_MAX;
  if (word != FO_ZERO && (word != FO_DENSE || attributes_.stage != FO_QUANTIZE)) {
    return "its layout must have only a residual, and to quantize perhaps a dense gradient";
  }
  if (bits != 2 && bits != 4 && bits != 8) return "its codes must have 2, 4 or 8 bits";
  if (rows < 1 || columns < 1 || rows > (int64_t{1} << 36) / columns) {
    return "its rows and columns must make 1 to 2^36 elements";
  }
  const Tiles tiles(rows, columns, bits);
  if (end > tiles.count) return "its span does not lie within it";
  packed_words_ += (end - begin) * tiles.words();
  values_ += PaddedValues(rows * columns);
  return "";
}

Buffer Signature::Result() const {
  if (ReturnsWords(attributes_.stage)) return {nullptr, FO_FLOAT32, {packed_words_}};
  if (attributes_.stage == FO_DEQUANTIZE) return {nullptr, FO_FLOAT32, {values_}};
  const int64_t tensors = attributes_.layout.size();
  if (ReturnsSums(attributes_.stage)) return {nullptr, FO_FLOAT64, {tensors, 2}};
  return {nullptr, FO_FLOAT64, {}};
}

std::string Signature::AddTensor(int64_t tensor) {
  const int64_t word = attributes_.layout[tensor];
  const int64_t source = word & kSourceMask;
  if (word < 0 || (word & UINT32_MAX) >= kLayoutEnd || source > FO_ACCUMULATED)
    return "unknown layout";
  if (std::string problem = CheckFormats(word); !problem.empty()) return problem;
  const bool accumulates = attributes_.stage == FO_ACCUMULATE;
  const bool updates = attributes_.stage == FO_UPDATE;
  if (accumulates && (source == FO_ABSENT || source == FO_ACCUMULATED)) {
    return "its layout has no gradient to accumulate";
  }
  const bool knows_rows = source == FO_SPARSE || (source == FO_ACCUMULATED && (word & kHasMarks));
  if (((word >> kFlagShift) & FO_LAZY) && !knows_rows) {
    return "its layout is lazy, with neither rows nor marks";
  }
  if (((word >> kFlagShift) & FO_LAZY) && attributes_.rule.find("adafactor") != std::string::npos) {
    return "its layout is lazy, which Adafactor cannot be";
  }

  const auto add = [&](Role role, bool written, int slot = 0) {
    AddVariable(tensor, role, slot, written);
  };
  const int64_t stage = attributes_.stage;
  const bool moves_weight =
      updates || stage == FO_SCATTER || stage == FO_APPLY_PIECES || stage == FO_QUANTIZE;
  const bool moves_slots =
      updates || stage == FO_SELECT || stage == FO_PROBE_PIECES || stage == FO_APPLY_PIECES;
  const bool has_slots = moves_slots && source != FO_ABSENT;
  add(kWeight, moves_weight);
  if (word & kHasMaster) add(kMaster, moves_weight);
  for (int slot = 0; has_slots && slot < rule_.slots; ++slot) add(kSlot, moves_slots, slot);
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
    // Other passes than the rule's take these as they are.
    const bool is_fixed = (attributes_.rule == "dgc" || is_factored()) && slot > 0;
    if ((format != FO_FLOATS && is_fixed) || (is_bytes && is_factored())) {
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
  std::optional<int64_t> own;
  std::optional<int64_t>& handle = offset < 0 ? own : arenas_[role][slot][format];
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
