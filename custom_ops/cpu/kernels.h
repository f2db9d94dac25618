// The passes as functions over one chunk. kernels.cc is compiled once for each instruction set.
#ifndef FUSEDOPT_CPU_KERNELS_H_
#define FUSEDOPT_CPU_KERNELS_H_

#include "step/passes.h"

namespace fusedopt::cpu {

struct Chunk {
  int64_t tensor;
  int64_t begin, end;
};

// The most that is widened at a time, unless a pass goes by rows. Slots of bytes never do.
constexpr int64_t kTileElements = 2048;

// What a pass that takes only float32 does with low-precision arrays. See cpu/staging.h.
struct Uses {
  bool is_staged;
  int slots;  // How many it reads.
  bool moves_slots, moves_weight;
};

struct Kernel {
  Walk (*walk_of)(const FoStep&, const FoTensor&);
  using Run = Partial (*)(const FoStep&, const FoTensor&, const Chunk&, const Sums&);
  Run run;
  Run run_halves;  // For a plain tensor whose slots are all bfloat16. May be null.
  Uses uses;
};

// Nearly all bytes of most models. These get loops of their own, with fewer tests for each pack.
FO_INLINE bool IsPlain(const FoTensor& tensor) {
  return tensor.source == FO_DENSE && tensor.weight_type == FO_FLOAT32 &&
         tensor.accumulator_type == FO_FLOAT32;
}

struct Kernels {
  Kernel accumulate, measure;
  Kernel factors[4];  // Null for a rule that is not factored.
  Kernel probe;       // Null for a rule with no trust ratio.
  Kernel apply, average, clear_marks;
  // Between the elements [begin, end) of one of a tensor's arrays, and a tile of float32.
  void (*widen)(const FoTensor&, int array, int64_t begin, int64_t end, float* tile);
  void (*narrow)(const FoTensor&, int array, int64_t begin, int64_t end, const float* tile,
                 uint32_t seed);
};

Kernels BaselineKernels(int rule);
Kernels Avx2Kernels(int rule);
Kernels Avx512Kernels(int rule);

// Those of fo_cpu_instruction_set(), which must not be null.
Kernels BestKernels(int rule);

}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_CPU_KERNELS_H_
