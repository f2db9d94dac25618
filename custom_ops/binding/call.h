// Turns the flat operands of an op into a checked FoStep. TensorFlow's kernels, the XLA lowering
// and the XLA handlers all go through here, so each refuses the same input with the same words.
#ifndef FUSEDOPT_BINDING_CALL_H_
#define FUSEDOPT_BINDING_CALL_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "abi.h"

namespace fusedopt {

// Attributes::layout has one word for each tensor: its FoSource, plus its FoFlags shifted left by
// kFlagShift, plus these.
enum LayoutBits : int64_t {
  kSourceMask = 7,
  kFlagShift = 3,
  kFlagMask = 15,
  kHasMaster = 1 << 7,
  kHasAverage = 1 << 8,
  kHasMarks = 1 << 9,
  kRoundedNorm = 1 << 10,
  kSlotFormatShift = 11,  // Two bits for each slot's FoSlotFormat.
  kMasterFormatShift = 17,
  kHasMomentum = 1 << 19,  // For FO_SELECT: the tensor has slot 0.
  kLayoutEnd = 1 << 20,
  kKeyShift = 32,  // FoTensor::key is the upper half.
};

inline int SlotFormatIn(int64_t word, int slot) {
  return word >> (kSlotFormatShift + 2 * slot) & 3;
}
inline int MasterFormatIn(int64_t word) { return word >> kMasterFormatShift & 3; }

// Beside the FoStages: FO_UPDATE with a rule that kReturnsLastSlot. The result has that slot,
// tensor after tensor. It is left unwritten for a tensor whose update does not happen.
constexpr int64_t kAdvance = FO_DEQUANTIZE + 1;

inline bool Compresses(int64_t stage) { return stage == FO_SELECT || stage == FO_SCATTER; }
inline bool HasCodes(int64_t stage) { return stage == FO_QUANTIZE || stage == FO_DEQUANTIZE; }
inline bool Packs(int64_t stage) { return Compresses(stage) || HasCodes(stage); }
inline bool TakesShards(int64_t stage) {
  return stage >= FO_MEASURE_SHARDS && stage <= FO_APPLY_SHARDS;
}
inline bool TakesRanges(int64_t stage) {
  return TakesShards(stage) || Packs(stage) || stage == kAdvance;
}
inline bool Updates(int64_t stage) { return stage == FO_UPDATE || stage == kAdvance; }
inline bool ReturnsWords(int64_t stage) { return stage == FO_SELECT || stage == FO_QUANTIZE; }
inline bool TakesErrorFeedback(int64_t stage) { return stage == FO_SELECT || HasCodes(stage); }
inline bool RunsRule(int64_t stage) {
  return Updates(stage) || stage == FO_PROBE_SHARDS || stage == FO_APPLY_SHARDS;
}
inline bool ReturnsFloats(int64_t stage) {
  return ReturnsWords(stage) || stage == FO_DEQUANTIZE || stage == kAdvance;
}
inline bool ReturnsSums(int64_t stage) {
  return stage == FO_MEASURE_SHARDS || stage == FO_PROBE_SHARDS;
}

struct Attributes {
  int64_t stage;
  std::string rule;  // Empty if the stage Packs, named if it RunsRule, and otherwise either.
  int64_t clip;
  bool skip_nonfinite;
  int64_t accumulation_steps;  // The attribute `window`.
  int64_t ema_overwrite_frequency;
  std::vector<int64_t> layout;
  // For each tensor the k of its top-k. Or three numbers: the bits of its codes, its rows and its
  // columns.
  std::vector<int64_t> keep;
  // The attribute `spans`: where each shard begins and ends in its flat weight. For top-k and
  // kAdvance that is the whole tensor, and for codes they count tiles.
  std::vector<int64_t> shard_ranges;
  // For each variable: its first element in a flat buffer, or -1. May be empty.
  std::vector<int64_t> offsets;
  int64_t waits;                   // The number of inputs that only say what must have run before.
  std::vector<std::string> names;  // For messages. May be empty.
};

// The inputs begin with these, named as in FoStep; an empty one stands for null. Then come the
// `waits`, and for each tensor its gradient if it is FO_DENSE, or its gradient and rows if it is
// FO_SPARSE. FO_SCATTER and FO_DEQUANTIZE end with `packed`, and FO_PROBE_SHARDS and
// FO_APPLY_SHARDS with `given_sums`. `packed` passes as float32, as a GPU keeps int32 on the host.
enum FixedInput {
  kMicroStep,
  kLearningRate,
  kDivisor,
  kSettings,
  kPenalties,
  kExclusions,
  kActive,
  kGivenSquareSum,
  kScales,
  kFixedInputs,
};

struct Buffer {
  void* data;
  FoType type;
  std::vector<int64_t> shape;
};

// What an op's attributes say about its operands. Errors are messages, and empty for success.
class FO_EXPORT Signature {
 public:
  // The variables come tensor by tensor, in this order, each where the layout has it.
  enum Role { kWeight, kMaster, kSlot, kAverage, kAccumulator, kMarks };
  struct Variable {
    int64_t tensor;
    Role role;
    int slot;
    int format;  // Of a slot or a master.
    int64_t handle;
    int64_t offset;  // In its flat buffer, or -1.
  };
  // The op takes one handle for each variable, but only one for all of a role, or of a slot, that
  // have an offset and one format. That flat buffer stands in the place of the first of them.
  struct Handle {
    int64_t tensor;
    bool written;
  };

  std::string Parse(Attributes attributes);
  std::string CheckCounts(size_t inputs, size_t handles) const;

  const Attributes& attributes() const { return attributes_; }
  int64_t packed_words() const { return packed_words_; }
  // The op's one result, with no data: `packed`, `values`, `sums`, `square_sum` or the last slots.
  Buffer Result() const;
  const FoRule& rule() const { return rule_; }
  // See FoTensor::matrix_rows.
  bool is_factored() const { return is_factored_; }
  const std::vector<Variable>& variables() const { return variables_; }
  const std::vector<Handle>& handles() const { return handles_; }

  std::string Describe(int64_t tensor, const std::string& problem) const;
  std::string Describe(const FoError& error) const { return Describe(error.tensor, error.message); }

 private:
  std::string ParseRule();
  std::string AddTensor(int64_t tensor);
  std::string CheckFormats(int64_t word) const;
  void AddVariable(int64_t tensor, Role role, int slot, bool written);
  std::string CheckOffsets() const;
  std::string ParseKeep();
  std::string ParseShardRanges();
  std::string ParseSizes();
  std::string ParseTopK(int64_t tensor, int64_t size);
  std::string ParseCodes(int64_t tensor, int64_t begin, int64_t end);

  Attributes attributes_;
  FoRule rule_;
  bool is_factored_ = false, can_be_lazy_ = true;
  int low_precision_slots_ = 0;
  std::vector<Variable> variables_;
  std::vector<Handle> handles_;
  // Their handles, by role, slot and format.
  std::optional<int64_t> flat_buffers_[kMarks + 1][FO_MAX_SLOTS][FO_UNSIGNED_BYTES + 1];
  size_t input_count_ = kFixedInputs;
  int64_t packed_words_ = 0, values_ = 0;
};

class FO_EXPORT Call {
 public:
  // Follows no data pointer, so it can check shapes before there are buffers.
  std::string Bind(const Signature& signature, const std::vector<Buffer>& inputs,
                   const std::vector<Buffer>& handles, void* result);

  const FoStep* step() const { return &step_; }

 private:
  std::string BindPacked(const Signature& signature, const Buffer& last_input, void* result);
  std::string BindLastSlots(const Signature& signature, void* result);
  std::string BindSums(const Buffer& last_input, void* result);

  FoStep step_;
  std::vector<FoTensor> tensors_;
};

// Stands in for data that does not exist yet.
inline void* const kUnallocated = reinterpret_cast<void*>(alignof(std::max_align_t));

}  // namespace fusedopt

#endif  // FUSEDOPT_BINDING_CALL_H_
