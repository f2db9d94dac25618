// Reads a sparse gradient as the dense one, without building it.
//
// Padding tokens put thousands of entries on one row, and one GPU thread would take milliseconds to
// add them up. So a GPU first sums each aligned run of kRun entries that share a row, and then each
// such run of runs, into FoTensor::run_sums. The order of a sum still depends on `rows` alone.
#ifndef FUSEDOPT_STEP_SPARSE_H_
#define FUSEDOPT_STEP_SPARSE_H_

#include "step/walk.h"

namespace fusedopt {

constexpr int kRun = 32, kLongRun = kRun * kRun;

// The rows of run_sums: one for each run, and then one for each long run.
FO_INLINE int64_t RunCount(const FoTensor& tensor) {
  return tensor.entries / kRun + tensor.entries / kLongRun;
}

template <class Index>
FO_INLINE bool BeginsRun(const FoTensor& tensor, Index entry, int length) {
  return entry % length == 0 && entry + length <= Index(tensor.entries) &&
         tensor.rows[entry + length - 1] == tensor.rows[entry];
}

// Adds up load(data, type, item) over a row's entries, and moves `entry` past them.
template <class Value, bool kHasRunSums, class Index, class Load>
FO_INLINE Value SumEntries(const FoTensor& tensor, Index row, Index& entry, Index end, Load load) {
  Value sum = 0.0f;
  while (entry < end && Index(tensor.rows[entry]) == row) {
    if (kHasRunSums && BeginsRun(tensor, entry, kRun)) {
      const bool is_long = BeginsRun(tensor, entry, kLongRun);
      const Index item = is_long ? Index(tensor.entries) / kRun + entry / kLongRun : entry / kRun;
      sum = sum + load(tensor.run_sums, FO_FLOAT32, item);
      entry += is_long ? kLongRun : kRun;
    } else {
      sum = sum + load(tensor.gradient, tensor.gradient_type, entry++);
    }
  }
  return sum;
}

template <class P>
FO_INLINE P GatherSparse(const FoTensor& tensor, Place place) {
  constexpr bool kHasRunSums = P::kTeam > 1;
  using Index = IndexOf<P>;
  const Index width = tensor.row_size, end = place.end_entry, offset = place.offset;
  Index entry = place.first_entry;
  if (entry == end) return 0.0f;
  Index row = offset / width, column = offset - row * width;
  const auto is_before = [&](int64_t own) FO_LAMBDA { return Index(own) < row; };
  if (is_before(tensor.rows[entry])) entry = FirstEntry(tensor.rows, entry, end, is_before);

  if (kOnlyWholePacks<P> || column + place.count <= width) {
    return SumEntries<P, kHasRunSums>(
        tensor, row, entry, end, [&](const void* data, int type, Index item) FO_LAMBDA {
          return P::Load(data, type, int64_t{item} * width + column, place.count);
        });
  }
  // The pack straddles rows. FromLanes asks for the lanes in order.
  return P::FromLanes([&](int lane) FO_LAMBDA {
    if (lane >= place.count) return 0.0f;
    Index next = entry;
    const float sum = SumEntries<float, kHasRunSums>(
        tensor, row, next, end, [&](const void* data, int type, int64_t item) FO_LAMBDA {
          return LoadScalar(data, type, item * width + column);
        });
    if (++column == width) {
      column = 0;
      ++row;
      entry = next;
    }
    return sum;
  });
}

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_SPARSE_H_
