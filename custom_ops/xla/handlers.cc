// What XLA calls at run time: each handler checks its buffers, and runs the CPU or CUDA kernels.
#include "xla/handlers.h"

#include <string>
#include <string_view>
#include <vector>

#include "binding/call.h"
#include "step/sort.h"
#include "xla/ffi/api/ffi.h"

namespace fusedopt {
namespace {

namespace ffi = ::xla::ffi;

Buffer BufferOf(const ffi::AnyBuffer& buffer) {
  const auto type = [&] {
    switch (buffer.element_type()) {
      case ffi::DataType::F32:
        return FO_FLOAT32;
      case ffi::DataType::F16:
        return FO_FLOAT16;
      case ffi::DataType::BF16:
        return FO_BFLOAT16;
      case ffi::DataType::F64:
        return FO_FLOAT64;
      case ffi::DataType::S64:
        return FO_INT64;
      case ffi::DataType::PRED:
        return FO_BOOL;
      case ffi::DataType::S16:
        return FO_INT16;
      case ffi::DataType::U8:
        return FO_UINT8;
      default:
        return FO_OTHER_TYPE;
    }
  }();
  return {buffer.untyped_data(), type, {buffer.dimensions().begin(), buffer.dimensions().end()}};
}

// Splits the arguments, and makes sure that an update in place reaches the results.
std::string Collect(const Signature& signature, ffi::RemainingArgs arguments,
                    ffi::RemainingRets results, std::vector<Buffer>& inputs,
                    std::vector<Buffer>& variables) {
  const size_t variable_count = signature.handles().size();
  size_t next_result = 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto argument = arguments.get<ffi::AnyBuffer>(i);
    if (argument.has_error()) return argument.error().message();
    if (i + variable_count < arguments.size()) {
      inputs.push_back(BufferOf(*argument));
      continue;
    }
    if (signature.handles()[variables.size()].written) {
      auto result = results.get<ffi::AnyBuffer>(next_result++);
      if (result.has_error()) return result.error().message();
      if (argument->element_count() > 0 && (*result)->untyped_data() != argument->untyped_data()) {
        return "a written variable is not aliased to its result";
      }
    }
    variables.push_back(BufferOf(*argument));
  }
  return "";
}

struct Cpu {
  using Context = ffi::ThreadPool;
  using Argument = ffi::ThreadPool;
  static constexpr ffi::ErrorCode kFailure = ffi::ErrorCode::kInvalidArgument;
  static constexpr std::initializer_list<ffi::Traits> kTraits = {};

  static int Run(ffi::ThreadPool pool, const FoStep* step, ffi::AnyBuffer, FoError* error) {
    const FoThreads threads{
        static_cast<int32_t>(pool.num_threads()), &pool,
        [](void* pool, void (*task)(void*), void* argument) {
          static_cast<ffi::ThreadPool*>(pool)->Schedule([=] { task(argument); });
        }};
    return fo_cpu_run(step, &threads, error);
  }

  static int Sort(ffi::ThreadPool, const RowSort& sort, ffi::AnyBuffer, FoError*) {
    SortOnCpu(sort);
    return 0;
  }
};

#ifdef FO_WITH_CUDA
struct Cuda {
  using Context = ffi::PlatformStream<void*>;
  using Argument = void*;
  static constexpr ffi::ErrorCode kFailure = ffi::ErrorCode::kInternal;
  // The launches depend on attributes, shapes and addresses alone, so XLA may replay them.
  static constexpr std::initializer_list<ffi::Traits> kTraits = {ffi::Traits::kCmdBufferCompatible};

  static int Run(void* stream, const FoStep* step, ffi::AnyBuffer scratch, FoError* error) {
    if (static_cast<int64_t>(scratch.size_bytes()) < fo_cuda_scratch_bytes(step)) {
      *error = {-1, "the scratch result is too small"};
      return 1;
    }
    return fo_cuda_run(step, scratch.untyped_data(), stream, error);
  }

  static int Sort(void* stream, const RowSort& sort, ffi::AnyBuffer scratch, FoError* error) {
    if (static_cast<int64_t>(scratch.size_bytes()) < CudaSortScratchBytes(sort)) {
      *error = {-1, "the scratch result is too small"};
      return 1;
    }
    return SortOnCuda(sort, scratch.untyped_data(), stream, error);
  }
};
#endif

template <class Device>
ffi::Error Step(typename Device::Argument context, int64_t stage, std::string_view rule,
                int64_t clip, bool skip_nonfinite, int64_t accumulation_steps,
                int64_t ema_overwrite_frequency, ffi::Span<const int64_t> layout,
                ffi::Span<const int64_t> keep, ffi::Span<const int64_t> shard_ranges,
                ffi::Span<const int64_t> offsets, int64_t waits, ffi::RemainingArgs arguments,
                ffi::Result<ffi::AnyBuffer> result, ffi::Result<ffi::AnyBuffer> scratch,
                ffi::RemainingRets results) {
  Signature signature;
  std::vector<Buffer> inputs, variables;
  Call call;
  std::string problem =
      signature.Parse({stage,
                       std::string(rule),
                       clip,
                       skip_nonfinite,
                       accumulation_steps,
                       ema_overwrite_frequency,
                       std::vector<int64_t>(layout.begin(), layout.end()),
                       std::vector<int64_t>(keep.begin(), keep.end()),
                       std::vector<int64_t>(shard_ranges.begin(), shard_ranges.end()),
                       std::vector<int64_t>(offsets.begin(), offsets.end()),
                       waits,
                       {}});
  if (problem.empty()) problem = Collect(signature, arguments, results, inputs, variables);
  const Buffer actual = BufferOf(*result), wanted = signature.Result();
  if (problem.empty() && (actual.type != wanted.type || actual.shape != wanted.shape)) {
    problem = "the first result has the wrong type or shape";
  }
  if (problem.empty()) problem = call.Bind(signature, inputs, variables, actual.data);
  if (!problem.empty()) return ffi::Error::InvalidArgument(problem);

  FoError error;
  if (Device::Run(context, call.step(), *scratch, &error) == 0) return ffi::Error::Success();
  return ffi::Error(Device::kFailure, signature.Describe(error));
}

template <class Device>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<typename Device::Context>()
                                   .template Attr<int64_t>("stage")
                                   .template Attr<std::string_view>("rule")
                                   .template Attr<int64_t>("clip")
                                   .template Attr<bool>("skip_nonfinite")
                                   .template Attr<int64_t>("window")
                                   .template Attr<int64_t>("ema_overwrite_frequency")
                                   .template Attr<ffi::Span<const int64_t>>("layout")
                                   .template Attr<ffi::Span<const int64_t>>("keep")
                                   .template Attr<ffi::Span<const int64_t>>("spans")
                                   .template Attr<ffi::Span<const int64_t>>("offsets")
                                   .template Attr<int64_t>("waits")
                                   .RemainingArgs()
                                   .template Ret<ffi::AnyBuffer>()
                                   .template Ret<ffi::AnyBuffer>()
                                   .RemainingRets()
                                   .To(Step<Device>, Device::kTraits)
                                   .release();
  return handler->Call(frame);
}

using Rows = ffi::BufferR1<ffi::DataType::S64>;

template <class Device>
ffi::Error SortRows(typename Device::Argument context, int64_t row_count, Rows rows,
                    ffi::Result<Rows> sorted, ffi::Result<Rows> order,
                    ffi::Result<ffi::AnyBuffer> scratch) {
  const size_t entries = rows.element_count();
  if (entries > kMaxSortedEntries) return ffi::Error::InvalidArgument(kCannotSort);
  if (row_count < 0 || sorted->element_count() != entries || order->element_count() != entries) {
    return ffi::Error::InvalidArgument("the sort's row count or results do not fit its rows");
  }
  const RowSort sort{rows.typed_data(), static_cast<int64_t>(entries), row_count,
                     sorted->typed_data(), order->typed_data()};
  FoError error;
  if (Device::Sort(context, sort, *scratch, &error) == 0) return ffi::Error::Success();
  return ffi::Error(Device::kFailure, error.message);
}

template <class Device>
XLA_FFI_Error* HandleSort(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<typename Device::Context>()
                                   .template Attr<int64_t>("row_count")
                                   .template Arg<Rows>()
                                   .template Ret<Rows>()
                                   .template Ret<Rows>()
                                   .template Ret<ffi::AnyBuffer>()
                                   .To(SortRows<Device>, Device::kTraits)
                                   .release();
  return handler->Call(frame);
}

}  // namespace

bool RegisterXlaHandlers(const XLA_FFI_Api* api) {
  bool taken = !ffi::Ffi::RegisterStaticHandler(api, kXlaTarget, "Host", FusedOptXlaCpu);
  taken &= !ffi::Ffi::RegisterStaticHandler(api, kXlaSortTarget, "Host", FusedOptXlaSortCpu);
#ifdef FO_WITH_CUDA
  taken &= !ffi::Ffi::RegisterStaticHandler(api, kXlaTarget, "CUDA", FusedOptXlaCuda);
  taken &= !ffi::Ffi::RegisterStaticHandler(api, kXlaSortTarget, "CUDA", FusedOptXlaSortCuda);
#endif
  return taken;
}

}  // namespace fusedopt

XLA_FFI_Error* FusedOptXlaCpu(XLA_FFI_CallFrame* frame) {
  return fusedopt::Handle<fusedopt::Cpu>(frame);
}

XLA_FFI_Error* FusedOptXlaSortCpu(XLA_FFI_CallFrame* frame) {
  return fusedopt::HandleSort<fusedopt::Cpu>(frame);
}

#ifdef FO_WITH_CUDA
XLA_FFI_Error* FusedOptXlaCuda(XLA_FFI_CallFrame* frame) {
  return fusedopt::Handle<fusedopt::Cuda>(frame);
}

XLA_FFI_Error* FusedOptXlaSortCuda(XLA_FFI_CallFrame* frame) {
  return fusedopt::HandleSort<fusedopt::Cuda>(frame);
}
#endif
