// The four passes before a factored rule's probe, in their order. They advance the mean squares of
// each matrix's rows and columns, and fill the velocity with the product of the two.
//
// A row need not begin at an aligned address, even where its tensor does.
#ifndef FUSEDOPT_STEP_FACTORS_H_
#define FUSEDOPT_STEP_FACTORS_H_

#include "step/passes.h"

namespace fusedopt {

// The tensor as matrices. One of a single column is read as one of a single row, with the roles of
// the two slots swapped: the bytes are the same, and the packs are full.
struct Matrices : MatrixShape {
  FO_INLINE explicit Matrices(const FoTensor& tensor)
      : MatrixShape(ShapeOf(tensor)),
        velocity(tensor.slots[0]),
        velocity_type(tensor.slot_formats[0] == FO_HALVES ? FO_BFLOAT16 : FO_FLOAT32),
        of_rows(static_cast<float*>(tensor.columns == 1 ? tensor.slots[2] : tensor.slots[1])),
        of_columns(static_cast<float*>(tensor.columns == 1 ? tensor.slots[1] : tensor.slots[2])) {}

  void* velocity;
  int velocity_type;  // It is computed anew at each update, so rounding does not add up.
  float *of_rows, *of_columns;
};

// The threads of a share that work on one row together, and the rows that fall to them.
template <class P>
FO_INLINE Share TeamOf(Share share) {
  const int teams = share.threads / P::kTeam, team = share.thread / P::kTeam;
  const int64_t per_team = (share.end - share.begin + teams - 1) / teams;
  const int64_t begin = share.begin + team * per_team, end = begin + per_team;
  return {begin, end < share.end ? end : share.end, share.thread % P::kTeam, P::kTeam};
}

// Calls body(column, count) for this thread's packs in a row.
template <class P, class Body>
FO_INLINE void WalkColumns(int64_t columns, int thread, int threads, Body body) {
  int64_t column = thread * P::kLanes;
  for (; column + P::kLanes <= columns; column += threads * P::kLanes) body(column, P::kLanes);
  if (column < columns) body(column, static_cast<int>(columns - column));
}

// Calls body(item, column, count) for this thread's packs, where each item has a row of them.
template <class P, class Body>
FO_INLINE void WalkItems(int64_t columns, Share share, Body body) {
  const int across = ThreadsAcross<P>(columns, share);
  for (int64_t item = share.begin + share.thread / across; item < share.end;
       item += share.threads / across) {
    WalkColumns<P>(columns, share.thread % across, across,
                   [&](int64_t column, int count) FO_LAMBDA { body(item, column, count); });
  }
}

// The gradient as the rule sees it, at any offset.
class FinishedGradient {
 public:
  FO_INLINE FinishedGradient(const FoStep& step, const FoTensor& tensor, int64_t index,
                             const Sums& sums)
      : regularize_(Regularizers(step, index), tensor), clip_(step, sums) {}

  template <class P>
  FO_INLINE P Read(const FoTensor& tensor, int64_t offset, int count) const {
    return clip_(regularize_.Read<P>(tensor, Place{offset, count, 0, tensor.entries}));
  }

 private:
  Regularize regularize_;
  Clip clip_;
};

template <Walk kWalk>
struct FactorPass {
  static FO_INLINE Walk WalkOf(const FoStep&, const FoTensor& tensor) {
    return tensor.source == FO_ABSENT ? Walk::kNothing : kWalk;
  }

  static FO_INLINE bool Runs(const FoStep& step, int64_t index, const Sums& sums) {
    return IsLastMicroStep(step) && IsActive(step, index) && !IsSkipped(step, sums);
  }
};

template <class Rule>
struct AdvanceRows : FactorPass<Walk::kMatrixRows> {
  template <class P>
  static FO_INLINE Partial Run(const FoStep& step, const FoTensor& tensor, int64_t index,
                               Share share, const Sums& sums) {
    if (!Runs(step, index, sums)) return {};
    const auto rule = MakeRule<Rule>(step, index);
    const FinishedGradient gradient(step, tensor, index, sums);
    const Matrices m(tensor);
    const Share team = TeamOf<P>(share);
    for (int64_t row = team.begin; row < team.end; ++row) {
      typename P::SquareSum sum;
      WalkColumns<P>(m.columns, team.thread, team.threads,
                     [&](int64_t column, int count) FO_LAMBDA {
                       sum.Add(gradient.Read<P>(tensor, row * m.columns + column, count), count);
                     });
      const float mean = P::SumOverTeam(sum.Total()) / m.columns;
      if (team.thread == 0) m.of_rows[row] = rule.Advanced(m.of_rows[row], mean);
    }
    return {};
  }
};

// Leaves the bands' sums in the velocity, which is about to be replaced. One in bfloat16 has room
// for them if a band has two rows.
struct SumBands : FactorPass<Walk::kBands> {
  template <class P>
  static FO_INLINE Partial Run(const FoStep& step, const FoTensor& tensor, int64_t index,
                               Share share, const Sums& sums) {
    if (!Runs(step, index, sums)) return {};
    const FinishedGradient gradient(step, tensor, index, sums);
    const Matrices m(tensor);
    WalkItems<P>(m.columns, share, [&](int64_t band, int64_t column, int count) FO_LAMBDA {
      const int64_t matrix = band / m.bands, first = band % m.bands * m.band_rows;
      const int64_t rows = m.rows - first < m.band_rows ? m.rows - first : m.band_rows;
      const int64_t offset = (matrix * m.rows + first) * m.columns + column;
      P sum = 0.0f;
      for (int64_t row = 0; row < rows; ++row) {
        const P g = gradient.Read<P>(tensor, offset + row * m.columns, count);
        sum = sum + g * g;
      }
      sum.Store(m.velocity, FO_FLOAT32, band * m.columns + column, count);
    });
    return {};
  }
};

template <class Rule>
struct AdvanceColumns : FactorPass<Walk::kMatrices> {
  template <class P>
  static FO_INLINE Partial Run(const FoStep& step, const FoTensor& tensor, int64_t index,
                               Share share, const Sums& sums) {
    if (!Runs(step, index, sums)) return {};
    const auto rule = MakeRule<Rule>(step, index);
    const Matrices m(tensor);
    WalkItems<P>(m.columns, share, [&](int64_t matrix, int64_t column, int count) FO_LAMBDA {
      P sum = 0.0f;
      for (int64_t band = matrix * m.bands; band < (matrix + 1) * m.bands; ++band) {
        sum = sum + P::Load(m.velocity, FO_FLOAT32, band * m.columns + column, count);
      }
      const int64_t offset = matrix * m.columns + column;
      const P before = P::Load(m.of_columns, FO_FLOAT32, offset, count);
      rule.Advanced(before, sum / static_cast<float>(m.rows))
          .Store(m.of_columns, FO_FLOAT32, offset, count);
    });
    return {};
  }
};

// velocity = row * column / mean. The rows and the columns have the same mean, that of the whole
// matrix. It is taken from the columns, which this pass reads anyway.
struct MultiplyFactors : FactorPass<Walk::kMatrixRows> {
  template <class P>
  static FO_INLINE Partial Run(const FoStep& step, const FoTensor& tensor, int64_t index,
                               Share share, const Sums& sums) {
    if (!Runs(step, index, sums)) return {};
    const Matrices m(tensor);
    const Share team = TeamOf<P>(share);
    for (int64_t row = team.begin; row < team.end;) {
      const int64_t matrix = row / m.rows, end = (matrix + 1) * m.rows;
      const auto load = [&](int64_t column, int count) FO_LAMBDA {
        return P::Load(m.of_columns, FO_FLOAT32, matrix * m.columns + column, count);
      };
      typename P::SquareSum sum;
      WalkColumns<P>(m.columns, team.thread, team.threads,
                     [&](int64_t column, int count)
                         FO_LAMBDA { sum.Add(Sqrt(load(column, count)), count); });
      const float mean = P::SumOverTeam(sum.Total()) / m.columns;
      for (; row < end && row < team.end; ++row) {
        const float factor = mean == 0 ? 0 : m.of_rows[row] / mean;
        WalkColumns<P>(m.columns, team.thread, team.threads,
                       [&](int64_t column, int count) FO_LAMBDA {
                         (load(column, count) * factor)
                             .Store(m.velocity, m.velocity_type, row * m.columns + column, count);
                       });
      }
    }
    return {};
  }
};

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_FACTORS_H_
