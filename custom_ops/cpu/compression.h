// Top-k compression on the CPU. step/compression.h has the format of what is sent.
#ifndef FUSEDOPT_CPU_COMPRESSION_H_
#define FUSEDOPT_CPU_COMPRESSION_H_

#include "abi.h"

namespace fusedopt::cpu {

void Select(const FoStep& step, const FoThreads* threads);
void Scatter(const FoStep& step, const FoThreads* threads);

}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_CPU_COMPRESSION_H_
