// Chooses the kernels for this CPU, once.
#include <cstdlib>
#include <cstring>

#include "cpu/codes.h"
#include "cpu/kernels.h"

namespace fusedopt::cpu {
namespace {

struct InstructionSet {
  const char* name;
  bool available;
  Kernels (*kernels)(int rule);
  Codec* codec;
};

InstructionSet Choose() {
  const InstructionSet ascending[] = {
      {"baseline", true, BaselineKernels, BaselineCodec},
#if defined(__x86_64__)
      // Every CPU with AVX2 and FMA has F16C too, which older compilers cannot ask about.
      {"avx2", __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"), Avx2Kernels,
       Avx2Codec},
      {"avx512", __builtin_cpu_supports("avx512f") != 0, Avx512Kernels, Avx512Codec},
#else
      {"avx2", false, nullptr, nullptr},
      {"avx512", false, nullptr, nullptr},
#endif
  };
  const char* cap = std::getenv("TF_FUSEDOPT_MAX_ISA");
  if (!cap || !*cap) cap = "avx512";
  InstructionSet best{};
  for (const InstructionSet& candidate : ascending) {
    if (candidate.available) best = candidate;
    if (std::strcmp(candidate.name, cap) == 0) return best;
  }
  return {};
}

const InstructionSet& Chosen() {
  static const InstructionSet chosen = Choose();
  return chosen;
}

}  // namespace

Kernels BestKernels(int rule) { return Chosen().kernels(rule); }
Codec* BestCodec() { return Chosen().codec; }

}  // namespace fusedopt::cpu

const char* fo_cpu_instruction_set() { return fusedopt::cpu::Chosen().name; }
