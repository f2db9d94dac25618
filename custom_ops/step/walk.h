// How a pass visits a tensor: element by element, or only some of its rows.
//
// A backend supplies the pack P, a few floats that are computed on together. Beyond what a rule
// needs of it (rules/rule.h), where only the first `count` lanes may touch memory:
//
//   static constexpr int kLanes;
//   static P Load(const void* data, int type, int64_t offset, int count);  // Other lanes are 0.
//   static P FromLanes(lane -> float);
//   void Store(void* data, int type, int64_t offset, int count) const;
//   P RoundedTo(int type) const;
//   P Clamp(P value, float limit);          // NaN stays NaN.
//   P IfEqual(P a, P b, P then, P otherwise);
//   struct SquareSum { void Add(P, int count); double Total() const; };
//   static constexpr int kTeam;              // Neighbouring threads that can add up their values.
//   static double SumOverTeam(double);      // All of a team call it, and all get the sum.
#ifndef FUSEDOPT_STEP_WALK_H_
#define FUSEDOPT_STEP_WALK_H_

#include <type_traits>

#include "abi.h"
#include "rules/rule.h"
#include "step/half.h"

namespace fusedopt {

enum class Walk {
  kNothing,
  kElements,
  kEntries,
  kMarkedRows,
  kMarks,
  kMatrixRows,
  kBands,
  kMatrices
};

// The items that a backend cuts into chunks.
struct Extent {
  int64_t items;
  int64_t item_size;
};

FO_INLINE int64_t RowCount(const FoTensor& tensor) { return tensor.size / tensor.row_size; }

// The last two axes. A band is some neighbouring rows of one matrix: about the root of their
// number, so that a column's sum takes two short steps.
struct MatrixShape {
  int64_t rows, columns, band_rows, bands;
};

FO_INLINE MatrixShape ShapeOf(const FoTensor& tensor) {
  if (tensor.columns == 1) return {1, tensor.matrix_rows, 1, 1};  // See step/factors.h.
  int64_t band_rows = 16;
  while (band_rows * band_rows < tensor.matrix_rows) band_rows *= 2;
  if (band_rows > tensor.matrix_rows) band_rows = tensor.matrix_rows;
  return {tensor.matrix_rows, tensor.columns, band_rows,
          (tensor.matrix_rows + band_rows - 1) / band_rows};
}

FO_INLINE Extent ExtentOfMatrices(Walk walk, const FoTensor& tensor) {
  const MatrixShape shape = ShapeOf(tensor);
  const int64_t rows = tensor.size / shape.columns, matrices = rows / shape.rows;
  if (walk == Walk::kMatrixRows) return {rows, shape.columns};
  if (walk == Walk::kBands) return {matrices * shape.bands, shape.band_rows * shape.columns};
  return {matrices, shape.bands * shape.columns};
}

FO_INLINE Extent ExtentOf(Walk walk, const FoTensor& tensor) {
  if (walk == Walk::kNothing || tensor.size == 0) return {0, 1};
  if (walk == Walk::kElements) return {tensor.size, 1};
  if (walk >= Walk::kMatrixRows) return ExtentOfMatrices(walk, tensor);
  if (walk == Walk::kMarks) return {RowCount(tensor), 1};
  return {walk == Walk::kEntries ? tensor.entries : RowCount(tensor), tensor.row_size};
}

// One thread's part of a chunk: items [begin, end), shared among `threads`, a power of two. A chunk
// of elements begins at a multiple of FO_BLOCK.
struct Share {
  int64_t begin, end;
  int thread, threads;
};

// A pack's place in the tensor, and the sparse entries [first_entry, end_entry) that may cover it.
struct Place {
  int64_t offset;
  int count;
  int64_t first_entry, end_entry;
};

// The first of the entries [low, high) whose row is not one that is_before(row).
template <class Index, class IsBefore>
FO_INLINE Index FirstEntry(const int64_t* rows, Index low, Index high, IsBefore is_before) {
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    if (is_before(rows[middle])) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class Index>
FO_INLINE Index FirstEntryFrom(const int64_t* rows, Index low, Index high, int64_t row) {
  return FirstEntry(rows, low, high, [&](int64_t own) FO_LAMBDA { return own < row; });
}

// A backend sets this for a pack that it gives only chunks of elements, in whole packs and whole
// blocks, of a tensor whose rows no pack straddles. It has at most kMaxWholeElements, and no more
// entries.
template <class P>
constexpr bool kOnlyWholePacks = false;
constexpr int64_t kMaxWholeElements = int64_t{1} << 31;

// With 32 bits a GPU finds an address in one instruction, and needs half the registers.
template <class P>
using IndexOf = std::conditional_t<kOnlyWholePacks<P>, uint32_t, int64_t>;

// A backend raises this where it wants several whole packs with no test between them, so that their
// loads overlap.
template <class P>
constexpr int kPacksPerRound = 1;

template <class P, class Body>
FO_INLINE void WalkWholePacks(Share share, int64_t first_entry, int64_t end_entry, Body body) {
  const uint32_t stride = share.threads * P::kLanes, end = share.end;
  uint32_t offset = share.begin + share.thread * P::kLanes;
  if constexpr (kPacksPerRound<P> > 1) {
    for (; offset + (kPacksPerRound<P> - 1) * stride < end; offset += kPacksPerRound<P> * stride) {
      FO_UNROLL for (int i = 0; i < kPacksPerRound<P>; ++i) {
        body(Place{int64_t{offset} + i * stride, P::kLanes, first_entry, end_entry});
      }
    }
  }
  FO_NO_UNROLL for (; offset < end; offset += stride) {
    body(Place{offset, P::kLanes, first_entry, end_entry});
  }
}

// All who hold a part of a block come to one call, if only with a count of 0.
template <class P, class Body>
FO_INLINE void WalkWholeBlocks(Share share, int64_t first_entry, int64_t end_entry, Body body) {
  for (int64_t offset = share.begin + share.thread * P::kLanes; (offset & -FO_BLOCK) < share.end;
       offset += share.threads * P::kLanes) {
    const int64_t left = share.end - offset;
    const int count = left >= P::kLanes ? P::kLanes : left > 0 ? static_cast<int>(left) : 0;
    body(Place{offset, count, first_entry, end_entry});
  }
}

template <class P, bool kWholeBlocks = false, class Body>
FO_INLINE void WalkElements(const FoTensor& tensor, Share share, Body body) {
  using Index = IndexOf<P>;
  Index first = 0, end = 0;
  if (tensor.source == FO_SPARSE) {
    const Index width = tensor.row_size, entries = tensor.entries;
    first = FirstEntryFrom<Index>(tensor.rows, 0, entries, Index(share.begin) / width);
    end = FirstEntryFrom<Index>(tensor.rows, first, entries, Index(share.end - 1) / width + 1);
  }
  if constexpr (kOnlyWholePacks<P>) {
    WalkWholePacks<P>(share, first, end, body);
  } else if constexpr (kWholeBlocks && P::kLanes < FO_BLOCK) {
    WalkWholeBlocks<P>(share, first, end, body);
  } else {
    int64_t offset = share.begin + share.thread * P::kLanes;
    for (; offset + P::kLanes <= share.end; offset += share.threads * P::kLanes) {
      body(Place{offset, P::kLanes, first, end});
    }
    if (offset < share.end) body(Place{offset, static_cast<int>(share.end - offset), first, end});
  }
}

// How many threads share one row.
template <class P>
FO_INLINE int ThreadsAcross(int64_t row_size, Share share) {
  int across = 1;
  while (across < share.threads && int64_t{across} * P::kLanes < row_size) across *= 2;
  return across;
}

// The row that a walk visits for an item, or -1. The first of a row's entries stands for all.
FO_INLINE int64_t RowOf(Walk walk, const FoTensor& tensor, int64_t item, int64_t row_count) {
  if (walk != Walk::kEntries) return tensor.marks[item] ? item : -1;
  const int64_t row = tensor.rows[item];
  return row < 0 || row >= row_count || (item > 0 && tensor.rows[item - 1] == row) ? -1 : row;
}

template <class P, class Body>
FO_INLINE void WalkRows(Walk walk, const FoTensor& tensor, Share share, Body body) {
  const int across = ThreadsAcross<P>(tensor.row_size, share);
  const int64_t row_count = RowCount(tensor);
  for (int64_t item = share.begin + share.thread / across; item < share.end;
       item += share.threads / across) {
    const int64_t row = RowOf(walk, tensor, item, row_count);
    if (row < 0) continue;
    for (int64_t column = share.thread % across * P::kLanes; column < tensor.row_size;
         column += across * P::kLanes) {
      const int64_t left = tensor.row_size - column;
      const int count = left < P::kLanes ? static_cast<int>(left) : P::kLanes;
      body(Place{row * tensor.row_size + column, count, item, tensor.entries});
    }
  }
}

template <class P, bool kWholeBlocks = false, class Body>
FO_INLINE void WalkPacks(Walk walk, const FoTensor& tensor, Share share, Body body) {
  if (kOnlyWholePacks<P> || walk == Walk::kElements) {
    WalkElements<P, kWholeBlocks>(tensor, share, body);
  } else {
    WalkRows<P>(walk, tensor, share, body);
  }
}

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_WALK_H_
