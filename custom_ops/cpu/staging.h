// Runs a pass on low-precision state: a tile is widened to float32 in the first-level cache,
// updated by the ordinary kernel, and narrowed again. One loop for every mix of formats is half as
// fast, and slow to compile for each rule. Only bfloat16 slots beside a float32 weight gain from
// their own.
#ifndef FUSEDOPT_CPU_STAGING_H_
#define FUSEDOPT_CPU_STAGING_H_

#include "cpu/kernels.h"

namespace fusedopt::cpu {

Partial RunStaged(const Kernels& kernels, const Kernel& kernel, const FoStep& step,
                  const Chunk& chunk, const Sums& sums);

}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_CPU_STAGING_H_
