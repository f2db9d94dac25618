// The definitions of the step's ops, and their CPU and GPU kernels. binding/call.h describes the
// operands.
#include <vector>

#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/device.h"

namespace fusedopt {
namespace {

template <class Device, FoStage kStage>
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

template <FoStage kStage>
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

}  // namespace
}  // namespace fusedopt
