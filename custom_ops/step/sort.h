// A stable radix sort of a sparse gradient's rows, which the step's kernels need in order.
//
// TensorFlow and XLA sort all 64 bits, with up to a few dozen launches. A table's size bounds its
// rows, so here two or three passes do. Rows below the table come first and rows above it last,
// each in their given order.
#ifndef FUSEDOPT_STEP_SORT_H_
#define FUSEDOPT_STEP_SORT_H_

#include "abi.h"

#ifdef __CUDACC__
#define FO_ON_DEVICE_TOO __host__ __device__
#else
#define FO_ON_DEVICE_TOO
#endif

namespace fusedopt {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

struct RowSort {
  const int64_t* rows;
  int64_t entries;    // At most kMaxSortedEntries.
  int64_t row_count;  // Of the table.
  int64_t* sorted;
  int64_t* order;  // Where in `rows` each of `sorted` was.

  // Two more keys stand for the rows that are out of range.
  FO_ON_DEVICE_TOO int DigitOf(int64_t row, int pass) const {
    const uint64_t key = row < 0 ? 0 : static_cast<uint64_t>(row < row_count ? row : row_count) + 1;
    return key >> (pass * kDigitBits) & (kDigits - 1);
  }

  int Passes() const {
    int passes = 0;
    for (uint64_t key = static_cast<uint64_t>(row_count) + 1; key > 0; key >>= kDigitBits) ++passes;
    return passes;
  }
};

constexpr int64_t kMaxSortedEntries = INT32_MAX;
constexpr char kCannotSort[] = "a sparse gradient's rows must be a vector of fewer than 2^31";

FO_EXPORT void SortOnCpu(const RowSort& sort);

// These two exist in a CUDA build only, and behave as fo_cuda_scratch_bytes and fo_cuda_run do.
FO_EXPORT int64_t CudaSortScratchBytes(const RowSort& sort);
FO_EXPORT int SortOnCuda(const RowSort& sort, void* scratch, void* stream, FoError* error);

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_SORT_H_
