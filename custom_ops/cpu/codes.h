// The loops of FO_QUANTIZE and FO_DEQUANTIZE. codes.cc is compiled once for each instruction set.
#ifndef FUSEDOPT_CPU_CODES_H_
#define FUSEDOPT_CPU_CODES_H_

#include "abi.h"

namespace fusedopt::cpu {

// Runs the stage on the tiles [begin, end) of a tensor. The last two are where that tensor begins
// in `packed` and in `values`.
using Codec = void(const FoStep& step, int64_t index, int64_t begin, int64_t end,
                   int64_t first_word, int64_t first_value);

Codec BaselineCodec, Avx2Codec, Avx512Codec;

// That of fo_cpu_instruction_set(), which must not be null.
Codec* BestCodec();

}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_CPU_CODES_H_
