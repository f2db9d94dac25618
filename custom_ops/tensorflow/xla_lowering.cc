// Lowers the ops to one custom call each, whose results alias the written variables.
#include <unordered_set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "step/sort.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/compiler/tf2xla/xla_op_registry.h"
#include "tensorflow/glue.h"
#include "xla/handlers.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/shape_util.h"

namespace xla::ffi {
// TensorFlow 2.22 has it in another header than 2.20 and 2.21.
const XLA_FFI_Api* GetXlaFfiApi();
}  // namespace xla::ffi

namespace fusedopt {
namespace {

// The typed FFI takes its attributes as an MLIR dictionary.
std::string BackendConfig(const Attributes& attributes) {
  const auto array = [](const std::vector<int64_t>& values) {
    return absl::StrCat("array<i64", values.empty() ? "" : ": ", absl::StrJoin(values, ", "), ">");
  };
  return absl::StrCat(
      "{stage = ", attributes.stage, " : i64, rule = \"", attributes.rule,
      "\", clip = ", attributes.clip,
      " : i64, skip_nonfinite = ", attributes.skip_nonfinite ? "true" : "false",
      ", window = ", attributes.accumulation_steps,
      " : i64, ema_overwrite_frequency = ", attributes.ema_overwrite_frequency,
      " : i64, layout = ", array(attributes.layout), ", keep = ", array(attributes.keep),
      ", spans = ", array(attributes.shard_ranges), ", offsets = ", array(attributes.offsets),
      ", waits = ", attributes.waits, " : i64}");
}

// A custom call takes no dimension whose size is known only at run time, as the number of sparse
// entries can be. It gets the whole buffer, with the rows past the end marked as padding.
xla::XlaOp AtUpperBound(xla::XlaOp operand, const xla::Shape& shape) {
  if (shape.is_static()) return operand;
  xla::XlaBuilder* builder = operand.builder();
  xla::XlaOp whole = operand;
  for (size_t axis = 0; axis < shape.dimensions().size(); ++axis) {
    if (shape.is_dynamic_dimension(axis)) whole = xla::RemoveDynamicDimension(whole, axis);
  }
  if (shape.element_type() != xla::S64 || shape.dimensions().size() != 1) return whole;
  const xla::XlaOp is_entry =
      xla::Lt(xla::Iota(builder, xla::S32, shape.dimensions(0)), xla::GetDimensionSize(operand, 0));
  const xla::XlaOp padding = xla::ConstantR0<int64_t>(builder, FO_NO_ROW);
  return xla::Select(is_entry, whole, xla::Broadcast(padding, shape.dimensions()));
}

// XLA drops a handler of another FFI version without a word.
absl::Status RequireHandlers() {
  static const bool registered = RegisterXlaHandlers(xla::ffi::GetXlaFfiApi());
  if (registered) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "XLA refused tf_fusedopt's handlers. Rebuild it against this TensorFlow.");
}

// XLA makes three schedules, and takes the one whose peak it estimates to be least. It counts a
// variable twice while a call updates it. So a call that updates a whole model is the peak of all
// three, and the tie goes to the greedy schedule, which casts every weight to 16 bits at the start.
// The next two functions give it to the post-order, and make that follow the backward pass.
constexpr int64_t kLeastBytesToSchedule = 64 << 20;
constexpr int64_t kTieBreakerElements = 8192;

// The post-order computes an op's operands from the first to the last.
void ComputeLastFirst(absl::Span<xla::XlaOp> operands) {
  const std::vector<xla::XlaOp> reversed(operands.rbegin(), operands.rend());
  const xla::XlaOp barrier = xla::OptimizationBarrier(xla::Tuple(operands[0].builder(), reversed));
  for (size_t i = 0; i < operands.size(); ++i) {
    operands[i] = xla::GetTupleElement(barrier, operands.size() - 1 - i);
  }
}

// Adds a zero from a buffer that the greedy schedule fills before the call, and the post-order
// after.
xla::XlaOp WithTieBreaker(xla::XlaOp square_sum) {
  const xla::XlaOp zero = xla::ConstantR0<double>(square_sum.builder(), 0);
  const xla::XlaOp zeros = xla::OptimizationBarrier(xla::Broadcast(zero, {kTieBreakerElements}));
  return xla::Add(square_sum, xla::Reshape(xla::Slice(zeros, {0}, {1}, {1}), {}));
}

template <bool kOnGpu, int64_t kStage>
class StepLowering : public tf::XlaOpKernel {
 public:
  explicit StepLowering(tf::OpKernelConstruction* context) : XlaOpKernel(context) {
    OP_REQUIRES_OK(context, ReadSignature(context, kStage, signature_));
    OP_REQUIRES_OK(context, RequireHandlers());
  }

  void Compile(tf::XlaOpKernelContext* context) override {
    OP_REQUIRES_OK(context, Lower(context));
  }

 private:
  absl::Status Lower(tf::XlaOpKernelContext* context) const {
    const auto& roles = signature_.handles();
    const size_t first_variable = context->num_inputs() - roles.size();
    std::vector<xla::XlaOp> operands;
    std::vector<Buffer> inputs, variables;
    std::vector<tf::DataType> variable_types;

    for (size_t i = 0; i < first_variable; ++i) {
      TF_ASSIGN_OR_RETURN(const xla::Shape shape, context->InputXlaShape(i));
      if (!shape.IsArray()) return AsStatus("every input must be an array");
      operands.push_back(AtUpperBound(context->Input(i), shape));
      inputs.push_back(
          BufferOf(kUnallocated, context->input_type(i), tf::TensorShape(shape.dimensions())));
    }
    std::unordered_set<const tf::XlaResource*> seen;
    for (size_t i = 0; i < roles.size(); ++i) {
      tf::XlaResource* resource;
      TF_RETURN_IF_ERROR(context->GetResourceInput(first_variable + i, &resource));
      if (!seen.insert(resource).second) return VariableError(signature_, i, kListedTwice);
      if (!resource->initialized()) return VariableError(signature_, i, kNotInitialized);
      tf::TensorShape shape;
      TF_RETURN_IF_ERROR(context->ReadVariableInput(first_variable + i, resource->type(), &shape,
                                                    &operands.emplace_back()));
      variables.push_back(BufferOf(kUnallocated, resource->type(), shape));
      variable_types.push_back(resource->type());
    }
    Call call;
    TF_RETURN_IF_ERROR(AsStatus(call.Bind(signature_, inputs, variables, nullptr)));

    // The kernels need row-major buffers, and XLA is otherwise free to choose.
    std::vector<xla::Shape> operand_shapes;
    for (const xla::XlaOp operand : operands) {
      TF_ASSIGN_OR_RETURN(const xla::Shape shape, context->builder()->GetShape(operand));
      operand_shapes.push_back(
          xla::ShapeUtil::MakeShapeWithDescendingLayout(shape.element_type(), shape.dimensions()));
    }
    std::vector<xla::Shape> result_shapes = {
        xla::ShapeUtil::MakeShape(ReturnsFloats(kStage) ? xla::F32 : xla::F64,
                                  signature_.Result().shape),
        xla::ShapeUtil::MakeShape(xla::U8, {ScratchBytes(call.step())})};
    std::vector<std::pair<xla::ShapeIndex, std::pair<int64_t, xla::ShapeIndex>>> aliases;
    int64_t bytes_written = 0;
    for (size_t i = 0; i < roles.size(); ++i) {
      if (!roles[i].written) continue;
      const int64_t result = result_shapes.size(), operand = first_variable + i;
      aliases.push_back({{result}, {operand, {}}});
      result_shapes.push_back(operand_shapes[operand]);
      bytes_written += xla::ShapeUtil::ByteSizeOf(operand_shapes[operand]);
    }
    // A call that waits is one of several, which have their order already.
    const bool steers_schedule = kOnGpu && kStage == FO_UPDATE &&
                                 signature_.attributes().waits == 0 &&
                                 bytes_written >= kLeastBytesToSchedule;
    if (steers_schedule) ComputeLastFirst(absl::MakeSpan(operands).first(first_variable));

    const xla::XlaOp results = xla::CustomCallWithLayout(
        context->builder(), kXlaTarget, operands, xla::ShapeUtil::MakeTupleShape(result_shapes),
        operand_shapes, BackendConfig(signature_.attributes()), /*has_side_effect=*/false, aliases,
        /*literal=*/nullptr, xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
    const xla::XlaOp first = xla::GetTupleElement(results, 0);
    context->SetOutput(0, steers_schedule ? WithTieBreaker(first) : first);
    for (const auto& [result, operand] : aliases) {
      TF_RETURN_IF_ERROR(context->AssignVariable(operand.first,
                                                 variable_types[operand.first - first_variable],
                                                 xla::GetTupleElement(results, result[0])));
    }
    return absl::OkStatus();
  }

  static int64_t ScratchBytes([[maybe_unused]] const FoStep* step) {
#ifdef FO_WITH_CUDA
    if (kOnGpu) return fo_cuda_scratch_bytes(step);
#endif
    return 0;
  }

  Signature signature_;
};

template <bool kOnGpu>
class SortRowsLowering : public tf::XlaOpKernel {
 public:
  explicit SortRowsLowering(tf::OpKernelConstruction* context) : XlaOpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("row_count", &row_count_));
    OP_REQUIRES_OK(context, RequireHandlers());
  }

  void Compile(tf::XlaOpKernelContext* context) override {
    OP_REQUIRES_OK(context, Lower(context));
  }

 private:
  absl::Status Lower(tf::XlaOpKernelContext* context) const {
    TF_ASSIGN_OR_RETURN(const xla::Shape shape, context->InputXlaShape(0));
    if (shape.dimensions().size() != 1 || shape.dimensions(0) > kMaxSortedEntries) {
      return AsStatus(kCannotSort);
    }
    const xla::XlaOp rows = context->Input(0);
    const xla::Shape vector = xla::ShapeUtil::MakeShape(xla::S64, {shape.dimensions(0)});
    const xla::Shape scratch =
        xla::ShapeUtil::MakeShape(xla::U8, {ScratchBytes(shape.dimensions(0))});
    const xla::XlaOp results = xla::CustomCall(
        context->builder(), kXlaSortTarget, {AtUpperBound(rows, shape)},
        xla::ShapeUtil::MakeTupleShape({vector, vector, scratch}),
        absl::StrCat("{row_count = ", row_count_, " : i64}"), /*has_side_effect=*/false,
        /*output_operand_aliasing=*/{}, /*literal=*/nullptr, xla::SCHEDULE_NONE,
        xla::API_VERSION_TYPED_FFI);
    for (int i = 0; i < 2; ++i) {
      xla::XlaOp result = xla::GetTupleElement(results, i);
      // The padding is still last, as it lies above the table and the sort is stable.
      if (!shape.is_static()) {
        result = xla::SetDimensionSize(result, xla::GetDimensionSize(rows, 0), 0);
      }
      context->SetOutput(i, result);
    }
    return absl::OkStatus();
  }

  int64_t ScratchBytes([[maybe_unused]] int64_t entries) const {
#ifdef FO_WITH_CUDA
    if (kOnGpu) return CudaSortScratchBytes({nullptr, entries, row_count_, nullptr, nullptr});
#endif
    return 0;
  }

  int64_t row_count_;
};

// Not REGISTER_XLA_OP, which is ignored once TensorFlow has run any op.
#define FO_REGISTER_XLA_CPU(name, stage) \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU_XLA_JIT), StepLowering<false, stage>)
FO_FOR_EACH_OP(FO_REGISTER_XLA_CPU);
REGISTER_KERNEL_BUILDER(Name("FusedOptSortRows").Device(tf::DEVICE_CPU_XLA_JIT),
                        SortRowsLowering<false>);

#ifdef FO_WITH_CUDA
#define FO_REGISTER_XLA_GPU(name, stage) \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_GPU_XLA_JIT), StepLowering<true, stage>)
FO_FOR_EACH_OP(FO_REGISTER_XLA_GPU);
REGISTER_KERNEL_BUILDER(Name("FusedOptSortRows").Device(tf::DEVICE_GPU_XLA_JIT),
                        SortRowsLowering<true>);
#endif

}  // namespace
}  // namespace fusedopt
