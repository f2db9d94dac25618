// What the op kernels and the XLA lowering share.
#ifndef FUSEDOPT_TENSORFLOW_GLUE_H_
#define FUSEDOPT_TENSORFLOW_GLUE_H_

#include <string>
#include <utility>

#include "binding/call.h"
#include "tensorflow/core/framework/op_kernel.h"

// Expands DECLARE(op name, stage) for each op. In these names, a piece is a shard.
#define FO_FOR_EACH_OP(DECLARE)                        \
  DECLARE("FusedOptAccumulate", FO_ACCUMULATE);        \
  DECLARE("FusedOptMeasure", FO_MEASURE);              \
  DECLARE("FusedOptUpdate", FO_UPDATE);                \
  DECLARE("FusedOptSelect", FO_SELECT);                \
  DECLARE("FusedOptScatter", FO_SCATTER);              \
  DECLARE("FusedOptMeasurePieces", FO_MEASURE_SHARDS); \
  DECLARE("FusedOptProbePieces", FO_PROBE_SHARDS);     \
  DECLARE("FusedOptApplyPieces", FO_APPLY_SHARDS);     \
  DECLARE("FusedOptQuantize", FO_QUANTIZE);            \
  DECLARE("FusedOptDequantize", FO_DEQUANTIZE);        \
  DECLARE("FusedOptAdvance", kAdvance)

namespace fusedopt {

namespace tf = ::tensorflow;

inline absl::Status AsStatus(const std::string& problem) {
  return problem.empty() ? absl::OkStatus() : absl::InvalidArgumentError(problem);
}

inline Buffer BufferOf(void* data, tf::DataType dtype, const tf::TensorShape& shape) {
  const FoType type = dtype == tf::DT_FLOAT      ? FO_FLOAT32
                      : dtype == tf::DT_HALF     ? FO_FLOAT16
                      : dtype == tf::DT_BFLOAT16 ? FO_BFLOAT16
                      : dtype == tf::DT_DOUBLE   ? FO_FLOAT64
                      : dtype == tf::DT_INT64    ? FO_INT64
                      : dtype == tf::DT_BOOL     ? FO_BOOL
                      : dtype == tf::DT_INT16    ? FO_INT16
                      : dtype == tf::DT_UINT8    ? FO_UINT8
                                                 : FO_OTHER_TYPE;
  const auto dimensions = shape.dim_sizes();
  return {data, type, {dimensions.begin(), dimensions.end()}};
}

inline absl::Status ReadSignature(tf::OpKernelConstruction* context, int64_t stage,
                                  Signature& signature) {
  Attributes attributes;
  attributes.stage = stage;
  TF_RETURN_IF_ERROR(context->GetAttr("rule", &attributes.rule));
  TF_RETURN_IF_ERROR(context->GetAttr("clip", &attributes.clip));
  TF_RETURN_IF_ERROR(context->GetAttr("skip_nonfinite", &attributes.skip_nonfinite));
  TF_RETURN_IF_ERROR(context->GetAttr("window", &attributes.accumulation_steps));
  TF_RETURN_IF_ERROR(
      context->GetAttr("ema_overwrite_frequency", &attributes.ema_overwrite_frequency));
  TF_RETURN_IF_ERROR(context->GetAttr("layout", &attributes.layout));
  TF_RETURN_IF_ERROR(context->GetAttr("keep", &attributes.keep));
  TF_RETURN_IF_ERROR(context->GetAttr("spans", &attributes.shard_ranges));
  TF_RETURN_IF_ERROR(context->GetAttr("offsets", &attributes.offsets));
  TF_RETURN_IF_ERROR(context->GetAttr("waits", &attributes.waits));
  TF_RETURN_IF_ERROR(context->GetAttr("names", &attributes.names));
  TF_RETURN_IF_ERROR(AsStatus(signature.Parse(std::move(attributes))));
  int variables;
  TF_RETURN_IF_ERROR(context->GetAttr("N", &variables));
  return AsStatus(signature.CheckCounts(context->num_inputs() - variables, variables));
}

inline absl::Status VariableError(const Signature& signature, size_t variable,
                                  const std::string& problem) {
  return AsStatus(signature.Describe(signature.handles()[variable].tensor, problem));
}

constexpr char kListedTwice[] = "it, or a part of its state, is in the op's variables twice";
constexpr char kNotInitialized[] = "it, or a part of its state, is not initialized";

}  // namespace fusedopt

#endif  // FUSEDOPT_TENSORFLOW_GLUE_H_
