// A CUDA runtime that runs nothing, and hands each launch to launches.py.
#include <map>

namespace {

// The beginning of cudaLaunchConfig_t.
struct LaunchConfig {
  unsigned grid[3], block[3];
};

using Listener = void (*)(const char* kernel, unsigned blocks, unsigned threads, void** arguments);
Listener listener;

// In a function, as kernels are registered while static objects are still being constructed.
std::map<const void*, const char*>& Names() {
  static std::map<const void*, const char*> names;
  return names;
}

constexpr int kSuccess = 0, kNotSupported = 801;

int Refuse() { return kNotSupported; }

}  // namespace

extern "C" {

void listen_to_launches(Listener function) { listener = function; }

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  Names()[kernel] = name;
}

int cudaLaunchKernelExC(const LaunchConfig* config, const void* kernel, void** arguments) {
  if (config->grid[1] * config->grid[2] * config->block[1] * config->block[2] != 1) return Refuse();
  listener(Names().at(kernel), config->grid[0], config->block[0], arguments);
  return kSuccess;
}

// The default stream needs none of the driver's functions, but they must be found.
int cudaGetDriverEntryPoint(const char*, void** function) {
  *function = reinterpret_cast<void*>(Refuse);
  return kSuccess;
}
int cudaGetDriverEntryPointByVersion(const char* name, void** function) {
  return cudaGetDriverEntryPoint(name, function);
}

const char* cudaGetErrorString(int) { return "the model's runtime lacks this call"; }

void** __cudaRegisterFatBinary() { return nullptr; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
int __cudaGetKernel() { return Refuse(); }
int __cudaLaunchKernel() { return Refuse(); }
int __cudaPopCallConfiguration() { return Refuse(); }
int cudaLaunchKernel() { return Refuse(); }
int cudaMemcpyAsync() { return Refuse(); }
}
