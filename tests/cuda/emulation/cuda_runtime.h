// Stands in for CUDA's header, so that a host compiler builds custom_ops/cuda as it is.
//
// Blocks run one after another, and a block's threads are fibers. It shows faults of indexing,
// alignment, planning and barriers. It says nothing of the GPU's compiler, memory model or speed.
#ifndef FUSEDOPT_EMULATION_CUDA_RUNTIME_H_
#define FUSEDOPT_EMULATION_CUDA_RUNTIME_H_

#include <cstddef>
#include <functional>

#include "cuda.h"

#define CUDART_VERSION 13000
#define FO_TARGETS "the emulation"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

// With -fsanitize=alignment a misaligned access through these traps, as on a GPU.
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(8) ushort4 {
  unsigned short x, y, z, w;
};

struct alignas(4) uchar4 {
  unsigned char x, y, z, w;
};

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
extern dim3 threadIdx, blockIdx;

void __syncthreads();
double __shfl_down_sync(unsigned mask, double value, unsigned distance);
double __shfl_xor_sync(unsigned mask, double value, unsigned lanes);
unsigned long long __shfl_up_sync(unsigned mask, unsigned long long value, unsigned distance);

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// A fiber is never interrupted.
inline void atomicAdd(unsigned* sum, unsigned value) { *sum += value; }

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInvalidResourceHandle = 400,
  cudaErrorSymbolNotFound = 500,
  cudaErrorLaunchOutOfResources = 701,
};
enum cudaMemcpyKind { cudaMemcpyDeviceToDevice };
enum { cudaEnableDefault };
using cudaStream_t = CUstream;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream);

cudaError_t EmulateLaunch(const cudaLaunchConfig_t& config, size_t argument_bytes,
                          const std::function<void()>& thread);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return EmulateLaunch(*config, (sizeof(Parameters) + ...), [&] { kernel(arguments...); });
}

#endif  // FUSEDOPT_EMULATION_CUDA_RUNTIME_H_
