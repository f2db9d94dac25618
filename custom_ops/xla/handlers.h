// XLA FFI handlers for a step. Their attributes are those of binding/call.h, less `names`.
//
//   Arguments: the inputs, then the variables.
//   Results:   Signature::Result, scratch (bytes; for CUDA at least fo_cuda_scratch_bytes), then
//              each written variable, aliased to its argument.
//
// And those for step/sort.h, with the attribute `row_count`.
//
//   Arguments: the rows.
//   Results:   sorted, order, scratch (bytes; for CUDA at least CudaSortScratchBytes).
#ifndef FUSEDOPT_XLA_HANDLERS_H_
#define FUSEDOPT_XLA_HANDLERS_H_

#include "abi.h"
#include "xla/ffi/api/c_api.h"

extern "C" {
FO_EXPORT XLA_FFI_Error* FusedOptXlaCpu(XLA_FFI_CallFrame* frame);
FO_EXPORT XLA_FFI_Error* FusedOptXlaCuda(XLA_FFI_CallFrame* frame);  // In a CUDA build.
FO_EXPORT XLA_FFI_Error* FusedOptXlaSortCpu(XLA_FFI_CallFrame* frame);
FO_EXPORT XLA_FFI_Error* FusedOptXlaSortCuda(XLA_FFI_CallFrame* frame);  // In a CUDA build.
}

namespace fusedopt {

constexpr char kXlaTarget[] = "tf_fusedopt_step";
constexpr char kXlaSortTarget[] = "tf_fusedopt_sort_rows";

// Returns whether XLA took them.
bool RegisterXlaHandlers(const XLA_FFI_Api* api);

}  // namespace fusedopt

#endif  // FUSEDOPT_XLA_HANDLERS_H_
