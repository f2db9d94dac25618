// The ops that fill a bucket for a collective, and that empty one.
#include <vector>

#include "absl/strings/str_cat.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/device.h"

namespace fusedopt {
namespace {

// Joins tensors of any float type into one float32 vector, with no float32 copy of each.
template <class Device>
class JoinOp : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor& divisor = context->input(0);
    OP_REQUIRES(context, divisor.dims() == 0, AsStatus("the divisor must be a scalar"));
    int64_t size = 0;
    for (int i = 1; i < context->num_inputs(); ++i) size += context->input(i).NumElements();
    tf::Tensor* vector;
    OP_REQUIRES_OK(context, context->allocate_output(0, {size}, &vector));

    std::vector<FoTensor> tensors(context->num_inputs() - 1);
    float* next = static_cast<float*>(vector->data());
    for (size_t i = 0; i < tensors.size(); ++i) {
      const tf::Tensor& part = context->input(i + 1);
      FoTensor& tensor = tensors[i];
      tensor.gradient = part.data(), tensor.gradient_type = BufferOf(part).type;
      tensor.source = FO_DENSE, tensor.flags = FO_REPLACES;
      tensor.size = part.NumElements(), tensor.row_size = 1;
      tensor.accumulator = next;
      next += tensor.size;
    }
    FoStep step{};
    step.stage = FO_ACCUMULATE, step.rule = FO_NO_RULE, step.accumulation_steps = 1;
    step.divisor = static_cast<const float*>(divisor.data());
    step.tensors = tensors.data(), step.tensor_count = tensors.size();
    OP_REQUIRES_OK(context, Device::Run(context, Signature(), &step));
  }
};

REGISTER_OP("FusedOptJoin")
    .Input("divisor: float32")
    .Input("parts: T")
    .Output("vector: float32")
    .Attr("T: list({float32, float16, bfloat16}) >= 1")
    .SetShapeFn(tf::shape_inference::UnknownShape);

REGISTER_KERNEL_BUILDER(Name("FusedOptJoin").Device(tf::DEVICE_CPU), JoinOp<Cpu>);
#ifdef FO_WITH_CUDA
REGISTER_KERNEL_BUILDER(Name("FusedOptJoin").Device(tf::DEVICE_GPU), JoinOp<Gpu>);
#endif

// Copies parts of one vector into variables, in place. AssignVariableOp would make each variable
// share the vector's memory, and the next update would then have to copy it.
template <class Device>
class AssignOp : public tf::OpKernel {
 public:
  explicit AssignOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("offsets", &offsets_));
    OP_REQUIRES(context, offsets_.size() + 1 == static_cast<size_t>(context->num_inputs()),
                AsStatus("each variable needs an offset"));
  }

  void Compute(tf::OpKernelContext* context) override {
    const auto error = [](size_t i, const char* problem) {
      return AsStatus(absl::StrCat("Variable ", i, ": ", problem));
    };
    const tf::Tensor& vector = context->input(0);
    OP_REQUIRES(context, vector.dims() == 1, AsStatus("the values must be a vector"));
    LockedVariables locked;
    OP_REQUIRES_OK(context, locked.Acquire(context, offsets_.size(), error));
    for (size_t i = 0; i < locked.size(); ++i) {
      const bool fits = locked[i].dtype() == vector.dtype() && offsets_[i] >= 0 &&
                        offsets_[i] <= vector.NumElements() - locked[i].NumElements();
      OP_REQUIRES(context, fits, error(i, "the vector has no such part"));
      OP_REQUIRES_OK(context, Unshare<Device>(context, locked[i]));
    }
    for (size_t i = 0; i < locked.size(); ++i) {
      const int64_t size = locked[i].NumElements();
      if (size == 0) continue;
      OP_REQUIRES_OK(
          context, Device::Copy(context, vector.Slice(offsets_[i], offsets_[i] + size), locked[i]));
    }
  }

 private:
  std::vector<int64_t> offsets_;
};

REGISTER_OP("FusedOptAssign")
    .Input("vector: T")
    .Input("variables: N * resource")
    .Attr("T: {float32, float16, bfloat16}")
    .Attr("N: int >= 1")
    .Attr("offsets: list(int)")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

REGISTER_KERNEL_BUILDER(Name("FusedOptAssign").Device(tf::DEVICE_CPU), AssignOp<Cpu>);
#ifdef FO_WITH_CUDA
REGISTER_KERNEL_BUILDER(Name("FusedOptAssign").Device(tf::DEVICE_GPU).HostMemory("variables"),
                        AssignOp<Gpu>);
#endif

}  // namespace
}  // namespace fusedopt
