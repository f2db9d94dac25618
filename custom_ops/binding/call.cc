// Checks the types and shapes of an op's buffers, and fills an FoStep with them.
#include "binding/call.h"

#include <type_traits>

namespace fusedopt {
namespace {

using Shape = std::vector<int64_t>;

// Unsigned: the product of an empty tensor's other dimensions may overflow.
int64_t Product(const Shape& shape, size_t from = 0) {
  uint64_t product = 1;
  for (size_t i = from; i < shape.size(); ++i) product *= shape[i];
  return product;
}

std::string Text(const Shape& shape) {
  std::string text = "[";
  for (size_t i = 0; i < shape.size(); ++i) text += (i ? ", " : "") + std::to_string(shape[i]);
  return text + "]";
}

std::string Text(FoType type) {
  const char* const names[] = {"float32", "float16", "bfloat16", "float64",          "int64",
                               "bool",    "int16",   "uint8",    "another data type"};
  return names[type];
}

bool HasKernels(FoType type) { return type <= FO_BFLOAT16; }

std::string Expect(const char* what, const Buffer& buffer, FoType type, const Shape& shape) {
  if (buffer.type == type && buffer.shape == shape) return "";
  return std::string(what) + " must be " + Text(type) + " of shape " + Text(shape) + ", but is " +
         Text(buffer.type) + " of shape " + Text(buffer.shape);
}

std::string BindFixedInputs(const Signature& signature, const std::vector<Buffer>& inputs,
                            FoStep& step) {
  std::string problem;
  const auto required = [&](FixedInput input, const char* name, FoType type, const Shape& shape) {
    if (problem.empty()) problem = Expect(name, inputs[input], type, shape);
    return inputs[input].data;
  };
  const auto optional = [&](FixedInput input, const char* name, FoType type, const Shape& shape) {
    return Product(inputs[input].shape) == 0 ? nullptr : required(input, name, type, shape);
  };
  const int64_t count = step.tensor_count;
  const int64_t settings = FO_HYPERPARAMETERS + signature.rule().hyperparameters;
  step.micro_step = static_cast<int64_t*>(required(kMicroStep, "micro_step", FO_INT64, {}));
  step.learning_rate =
      static_cast<float*>(required(kLearningRate, "learning_rate", FO_FLOAT32, {}));
  step.divisor = static_cast<float*>(required(kDivisor, "divisor", FO_FLOAT32, {}));
  step.settings = static_cast<double*>(required(kSettings, "settings", FO_FLOAT64, {settings}));
  step.penalties = static_cast<float*>(optional(kPenalties, "penalties", FO_FLOAT32, {count, 2}));
  step.exclusions = static_cast<uint8_t*>(optional(kExclusions, "exclusions", FO_BOOL, {count, 2}));
  step.active = static_cast<uint8_t*>(optional(kActive, "active", FO_BOOL, {count}));
  step.given_square_sum =
      static_cast<double*>(optional(kGivenSquareSum, "given_square_sum", FO_FLOAT64, {}));
  step.scales = static_cast<double*>(optional(kScales, "scales", FO_FLOAT64, {count, 2}));
  return problem;
}

std::string BindWeight(const Buffer& weight, int64_t stage, int64_t word, FoTensor& tensor) {
  if (!HasKernels(weight.type)) {
    return "it must be float32, float16 or bfloat16, but is " + Text(weight.type);
  }
  if (TakesErrorFeedback(stage) && weight.type != FO_FLOAT32) {
    return "it is " + Text(weight.type) + ", but error feedback must be float32";
  }
  const bool meets_rule = stage >= FO_UPDATE && (word & kSourceMask) != FO_ABSENT;
  tensor.master_format = MasterFormatIn(word);
  const bool keeps_precision = (word & kHasMaster) || tensor.master_format == FO_NO_MASTER;
  if (weight.type == FO_FLOAT32 ? keeps_precision : meets_rule && !keeps_precision) {
    return "it is " + Text(weight.type) + ", and exactly the 16-bit weights need a master copy";
  }
  if (tensor.master_format == FO_REMAINDER && weight.type != FO_BFLOAT16) {
    return "only a bfloat16 weight can have a remainder";
  }
  tensor.key = word >> kKeyShift;
  tensor.weight = weight.data;
  tensor.weight_type = weight.type;
  tensor.size = Product(weight.shape);
  tensor.row_size = Product(weight.shape, 1);
  if (const size_t rank = weight.shape.size(); rank >= 2) {
    tensor.matrix_rows = weight.shape[rank - 2];
    tensor.columns = weight.shape[rank - 1];
  }
  tensor.source = word & kSourceMask;
  tensor.flags = ((word >> kFlagShift) & kFlagMask) | (word & kRoundedNorm ? FO_ROUNDED_NORM : 0);
  if (weight.shape.empty() && (tensor.source == FO_SPARSE || (word & kHasMarks))) {
    return "a scalar has no rows";
  }
  return "";
}

std::string CutOut(const int64_t* range, Buffer& weight) {
  if (range[0] < 0 || range[1] < range[0] || range[1] > Product(weight.shape)) {
    return "its shard range does not lie within it";
  }
  weight.data = static_cast<char*>(weight.data) + range[0] * (weight.type == FO_FLOAT32 ? 4 : 2);
  weight.shape = {range[1] - range[0]};
  return "";
}

// An exchange's own state, in the place of a weight. It takes the shape of its gradient, if any.
std::string TakeFromFlatBuffer(const Attributes& attributes, const Signature::Variable& variable,
                               const Buffer* gradient, Buffer& weight) {
  const int64_t i = variable.tensor;
  const int64_t size = HasCodes(attributes.stage)
                           ? attributes.keep[3 * i + 1] * attributes.keep[3 * i + 2]
                           : attributes.shard_ranges[2 * i + 1];
  if (weight.type != FO_FLOAT32 || size < 0 || variable.offset > Product(weight.shape) - size) {
    return "it must lie within a flat buffer of float32";
  }
  weight.data = static_cast<char*>(weight.data) + variable.offset * sizeof(float);
  const bool is_dense = (attributes.layout[i] & kSourceMask) == FO_DENSE;
  weight.shape = is_dense && Product(gradient->shape) == size ? gradient->shape : Shape{size};
  return "";
}

// Consumes the tensor's inputs.
std::string BindGradient(const Buffer*& inputs, const Shape& weight_shape, FoTensor& tensor) {
  if (tensor.source != FO_DENSE && tensor.source != FO_SPARSE) return "";
  const Buffer& gradient = *inputs++;
  const FoType type = HasKernels(gradient.type) ? gradient.type : FO_FLOAT32;
  tensor.gradient = gradient.data;
  tensor.gradient_type = type;
  if (tensor.source == FO_DENSE) return Expect("its gradient", gradient, type, weight_shape);

  const Buffer& rows = *inputs++;
  tensor.rows = static_cast<int64_t*>(rows.data);
  tensor.entries = Product(rows.shape);
  Shape shape = weight_shape;
  shape[0] = tensor.entries;
  const std::string problem = Expect("its rows", rows, FO_INT64, {tensor.entries});
  return problem.empty() ? Expect("its sparse gradient", gradient, type, shape) : problem;
}

std::string BindState(const Signature& signature, const Signature::Variable& variable,
                      const Buffer& buffer, Shape shape, FoTensor& tensor) {
  if (signature.is_factored() && variable.role == Signature::kSlot) {
    if (shape.size() < 2) return "a factored rule needs at least two axes";
    if (variable.format != FO_FLOATS && (tensor.matrix_rows < 2 || tensor.columns < 2)) {
      return "a factored rule needs two rows and two columns for a low-precision slot";
    }
    if (variable.slot > 0) shape.erase(shape.end() - variable.slot);
  }
  // One of the error feedback and the momentum may be in a flat buffer, and the other have a shape.
  const bool is_masked_momentum = signature.attributes().stage == FO_SELECT;
  if (is_masked_momentum && Product(buffer.shape) == tensor.size) shape = buffer.shape;
  const auto bind = [&](const char* what, auto*& pointer, FoType type = FO_FLOAT32) {
    char* data = static_cast<char*>(buffer.data);
    std::string problem;
    if (variable.offset < 0) {
      problem = Expect(what, buffer, type, shape);
    } else if (buffer.type != type || variable.offset > Product(buffer.shape) - Product(shape)) {
      problem = std::string(what) + " must lie within a flat buffer of " + Text(type);
    } else {
      data += variable.offset * (type == FO_FLOAT32 ? 4 : type == FO_UINT8 ? 1 : 2);
    }
    pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(data);
    return problem;
  };
  switch (variable.role) {
    case Signature::kMaster:
      return bind("its master copy", tensor.master,
                  variable.format == FO_REMAINDER ? FO_INT16 : FO_FLOAT32);
    case Signature::kSlot: {
      const FoType types[] = {FO_FLOAT32, FO_BFLOAT16, FO_UINT8, FO_UINT8};
      tensor.slot_formats[variable.slot] = variable.format;
      if (variable.format >= FO_SIGNED_BYTES) {
        shape = {(tensor.size + FO_BLOCK - 1) / FO_BLOCK * (FO_BLOCK + 1)};
      }
      return bind("its slot", tensor.slots[variable.slot], types[variable.format]);
    }
    case Signature::kAverage:
      return bind("its average", tensor.average);
    case Signature::kAccumulator:
      tensor.accumulator_type = HasKernels(buffer.type) ? buffer.type : FO_FLOAT32;
      return bind("its accumulator", tensor.accumulator, FoType(tensor.accumulator_type));
    default:
      tensor.marks = static_cast<uint8_t*>(buffer.data);
      return Expect("its marks", buffer, FO_BOOL, {shape[0]});
  }
}

}  // namespace

std::string Call::Bind(const Signature& signature, const std::vector<Buffer>& inputs,
                       const std::vector<Buffer>& handles, void* result) {
  std::string problem = signature.CheckCounts(inputs.size(), handles.size());
  if (!problem.empty()) return problem;

  const Attributes& attributes = signature.attributes();
  tensors_.assign(attributes.layout.size(), FoTensor{});
  step_ = {};
  step_.stage = Updates(attributes.stage) ? FO_UPDATE : attributes.stage;
  step_.rule = signature.rule().id;
  step_.clip = attributes.clip;
  step_.skip_nonfinite = attributes.skip_nonfinite;
  step_.accumulation_steps = attributes.accumulation_steps;
  step_.ema_overwrite_frequency = attributes.ema_overwrite_frequency;
  if (signature.Result().shape.empty()) step_.square_sum = static_cast<double*>(result);
  step_.tensors = tensors_.data();
  step_.tensor_count = tensors_.size();
  problem = BindFixedInputs(signature, inputs, step_);
  if (!problem.empty()) return problem;

  const Buffer* next_input = inputs.data() + kFixedInputs + attributes.waits;
  Buffer weight;
  for (const Signature::Variable& variable : signature.variables()) {
    FoTensor& tensor = tensors_[variable.tensor];
    if (variable.role == Signature::kWeight) {
      weight = handles[variable.handle];
      const int64_t word = attributes.layout[variable.tensor];
      if (variable.offset >= 0) {
        problem = TakeFromFlatBuffer(attributes, variable, next_input, weight);
      }
      if (problem.empty() && TakesShards(step_.stage) && !attributes.shard_ranges.empty()) {
        problem = CutOut(&attributes.shard_ranges[2 * variable.tensor], weight);
      }
      if (problem.empty()) problem = BindWeight(weight, step_.stage, word, tensor);
      if (problem.empty()) problem = BindGradient(next_input, weight.shape, tensor);
      if ((tensor.flags & FO_PENALIZED) && !step_.penalties) problem = "its penalties are missing";
    } else {
      problem = BindState(signature, variable, handles[variable.handle], weight.shape, tensor);
    }
    if (!problem.empty()) return signature.Describe(variable.tensor, problem);
  }
  if (attributes.stage == kAdvance) return BindLastSlots(signature, result);
  if (Packs(step_.stage)) return BindPacked(signature, inputs.back(), result);
  return TakesShards(step_.stage) ? BindSums(inputs.back(), result) : "";
}

std::string Call::BindLastSlots(const Signature& signature, void* result) {
  float* next = static_cast<float*>(result ? result : kUnallocated);
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (signature.attributes().shard_ranges[2 * i + 1] != tensors_[i].size) {
      return signature.Describe(i, "its shard range must be all of it");
    }
    tensors_[i].slots[signature.rule().slots - 1] = next;
    next += tensors_[i].size;
  }
  return "";
}

std::string Call::BindSums(const Buffer& last_input, void* result) {
  if (ReturnsSums(step_.stage)) step_.sums = static_cast<double*>(result);
  if (step_.stage == FO_MEASURE_SHARDS) return "";
  step_.given_sums = static_cast<double*>(last_input.data);
  Shape shape{step_.tensor_count, 2};
  if (step_.stage == FO_APPLY_SHARDS) shape.insert(shape.begin(), 2);
  return Expect("given_sums", last_input, FO_FLOAT64, shape);
}

std::string Call::BindPacked(const Signature& signature, const Buffer& last_input, void* result) {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    FoTensor& tensor = tensors_[i];
    const Attributes& attributes = signature.attributes();
    const int64_t begin = attributes.shard_ranges[2 * i];
    const int64_t length = attributes.shard_ranges[2 * i + 1] - begin;
    if (HasCodes(step_.stage)) {
      const int64_t* const keep = &attributes.keep[3 * i];
      tensor.bits = keep[0], tensor.matrix_rows = keep[1], tensor.columns = keep[2];
      tensor.first_tile = begin, tensor.tile_count = length;
      if (tensor.matrix_rows * tensor.columns != tensor.size) {
        return signature.Describe(i, "its rows and columns must make all of it");
      }
    } else {
      if (length != tensor.size) return signature.Describe(i, "its shard range must be all of it");
      tensor.top_k = attributes.keep[i];
    }
  }
  const bool sends = ReturnsWords(step_.stage);
  step_.packed = static_cast<uint32_t*>(sends ? result : last_input.data);
  step_.packed_words = signature.packed_words();
  step_.replicas = sends || last_input.shape.empty() ? 1 : last_input.shape[0];
  if (step_.stage == FO_DEQUANTIZE) step_.values = static_cast<float*>(result);
  if (sends) return "";
  return Expect("packed", last_input, FO_FLOAT32, {step_.replicas, step_.packed_words});
}

}  // namespace fusedopt
