// The definitions of the step's ops, and their CPU and GPU kernels. binding/call.h describes the
// operands, and step/sort.h those of the sort.
#include <vector>

#include "step/sort.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/device.h"

namespace fusedopt {
namespace {

template <class Device, int64_t kStage>
class StepOp : public tf::OpKernel {
 public:
  explicit StepOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, ReadSignature(context, kStage, signature_));
  }

  void Compute(tf::OpKernelContext* context) override {
    LockedVariables locked;
    const auto error = [&](size_t i, const char* problem) {
      return VariableError(signature_, i, problem);
    };
    OP_REQUIRES_OK(context, locked.Acquire(context, signature_.handles().size(), error));

    std::vector<Buffer> inputs(context->num_inputs() - locked.size()), variables(locked.size());
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = BufferOf(context->input(i));
    for (size_t i = 0; i < variables.size(); ++i) {
      if (signature_.handles()[i].written)
        OP_REQUIRES_OK(context, Unshare<Device>(context, locked[i]));
      variables[i] = BufferOf(locked[i]);
    }
    tf::Tensor* result;
    const tf::TensorShape result_shape(signature_.Result().shape);
    OP_REQUIRES_OK(context, context->allocate_output(0, result_shape, &result));

    Call call;
    OP_REQUIRES_OK(context, AsStatus(call.Bind(signature_, inputs, variables, result->data())));
    OP_REQUIRES_OK(context, Device::Run(context, signature_, call.step()));
  }

 private:
  Signature signature_;
};

template <int64_t kStage>
absl::Status ResultShape(tf::shape_inference::InferenceContext* context) {
  const int rank = ReturnsSums(kStage) ? 2 : ReturnsFloats(kStage) ? 1 : 0;
  context->set_output(0, context->UnknownShapeOfRank(rank));
  return absl::OkStatus();
}

#define FO_DEFINE_OP(name, stage)                                           \
  REGISTER_OP(name)                                                         \
      .Input("inputs: T")                                                   \
      .Input("variables: N * resource")                                     \
      .Output(ReturnsFloats(stage) ? "result: float32" : "result: float64") \
      .Attr("T: list(type)")                                                \
      .Attr("N: int >= 1")                                                  \
      .Attr("rule: string")                                                 \
      .Attr("layout: list(int)")                                            \
      .Attr("keep: list(int) = []")                                         \
      .Attr("spans: list(int) = []")                                        \
      .Attr("offsets: list(int) = []")                                      \
      .Attr("waits: int = 0")                                               \
      .Attr("names: list(string) = []")                                     \
      .Attr("clip: int = 0")                                                \
      .Attr("skip_nonfinite: bool = false")                                 \
      .Attr("window: int = 1")                                              \
      .Attr("ema_overwrite_frequency: int = 0")                             \
      .SetIsStateful()                                                      \
      .SetShapeFn(ResultShape<stage>);                                      \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU), StepOp<Cpu, stage>)
FO_FOR_EACH_OP(FO_DEFINE_OP);

#ifdef FO_WITH_CUDA
#define FO_REGISTER_GPU(name, stage)                                                 \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_GPU).HostMemory("variables"), \
                          StepOp<Gpu, stage>)
FO_FOR_EACH_OP(FO_REGISTER_GPU);
#endif

absl::Status Sort(Cpu, tf::OpKernelContext*, const RowSort& sort) {
  SortOnCpu(sort);
  return absl::OkStatus();
}

#ifdef FO_WITH_CUDA
absl::Status Sort(Gpu, tf::OpKernelContext* context, const RowSort& sort) {
  void* stream;
  TF_RETURN_IF_ERROR(Gpu::FindStream(context, stream));
  tf::Tensor scratch;
  TF_RETURN_IF_ERROR(context->allocate_temp(tf::DT_UINT8, {CudaSortScratchBytes(sort)}, &scratch));
  FoError error;
  const int failed = SortOnCuda(sort, scratch.data(), stream, &error);
  return failed ? absl::InternalError(error.message) : absl::OkStatus();
}
#endif

template <class Device>
class SortRowsOp : public tf::OpKernel {
 public:
  explicit SortRowsOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("row_count", &row_count_));
  }

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor& rows = context->input(0);
    OP_REQUIRES(context, rows.dims() == 1 && rows.NumElements() <= kMaxSortedEntries,
                AsStatus(kCannotSort));
    tf::Tensor *sorted, *order;
    OP_REQUIRES_OK(context, context->allocate_output(0, rows.shape(), &sorted));
    OP_REQUIRES_OK(context, context->allocate_output(1, rows.shape(), &order));
    const RowSort sort{static_cast<const int64_t*>(rows.data()), rows.NumElements(), row_count_,
                       static_cast<int64_t*>(sorted->data()), static_cast<int64_t*>(order->data())};
    OP_REQUIRES_OK(context, Sort(Device(), context, sort));
  }

 private:
  int64_t row_count_;
};

REGISTER_OP("FusedOptSortRows")
    .Input("rows: int64")
    .Output("sorted: int64")
    .Output("order: int64")
    .Attr("row_count: int >= 0")
    .SetShapeFn([](tf::shape_inference::InferenceContext* context) {
      context->set_output(0, context->input(0));
      context->set_output(1, context->input(0));
      return absl::OkStatus();
    });

REGISTER_KERNEL_BUILDER(Name("FusedOptSortRows").Device(tf::DEVICE_CPU), SortRowsOp<Cpu>);
#ifdef FO_WITH_CUDA
REGISTER_KERNEL_BUILDER(Name("FusedOptSortRows").Device(tf::DEVICE_GPU), SortRowsOp<Gpu>);
#endif

}  // namespace
}  // namespace fusedopt
