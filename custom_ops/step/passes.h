// The passes over memory that make a step. A backend only cuts tensors into chunks, runs the chunks
// and adds up what they return, in a fixed order.
//
//   FO_ACCUMULATE   Accumulate
//   FO_MEASURE      Measure
//   FO_UPDATE       Measure if NeedsMeasure, step/factors.h and Probe if the rule has
//                   them, Apply, Average, ClearMarks
//   FO_*_SHARDS     Measure, Probe or Apply alone
//
// WalkOf says what a pass visits, from host data alone. Whether a chunk then does anything (is this
// the last micro-step, is the step skipped?) is read on the device, so the host never waits for it.
// Probe and Apply take low-precision state only with kLowPrecision, so float32 state pays nothing.
// `index` is the tensor's position in the step. Run never follows FoStep::tensors.
#ifndef FUSEDOPT_STEP_PASSES_H_
#define FUSEDOPT_STEP_PASSES_H_

#include "step/stages.h"

namespace fusedopt {

struct Partial {
  double first, second;
};

FO_INLINE bool NeedsMeasure(const FoStep& step) {
  if (step.stage != FO_UPDATE) return step.stage == FO_MEASURE || step.stage == FO_MEASURE_SHARDS;
  if (step.clip == FO_CLIP_NORM) return true;
  return !step.given_square_sum && (step.skip_nonfinite || step.clip == FO_CLIP_GLOBAL_NORM);
}

// The elements that an update changes.
FO_INLINE Walk UpdatedPart(const FoTensor& tensor) {
  if (tensor.source == FO_ABSENT) return Walk::kNothing;
  if (!(tensor.flags & FO_LAZY)) return Walk::kElements;
  return tensor.source == FO_SPARSE ? Walk::kEntries : Walk::kMarkedRows;
}

template <class Rule>
FO_INLINE Rule MakeRule(const FoStep& step, int64_t index) {
  return Rule(HyperparametersOf<Rule>(step), LearningRate(step, index), UpdateNumber(step));
}

// cuda/any_rule.h answers these two at run time.
template <class Rule>
FO_INLINE int SlotCount(const Rule&) {
  return kElementSlots<Rule>;
}

template <class Rule>
FO_INLINE bool OnlyDecaysWeight(const Rule&) {
  return kOnlyDecaysWeight<Rule>;
}

struct Accumulate {
  static FO_INLINE Walk WalkOf(const FoStep&, const FoTensor& tensor) {
    const bool only_rows = tensor.source == FO_SPARSE && !(tensor.flags & FO_PENALIZED);
    return only_rows ? Walk::kEntries : Walk::kElements;
  }

  template <class P>
  static FO_INLINE Partial Run(const FoStep& step, const FoTensor& tensor, int64_t index,
                               Share share, const Sums&) {
    const Walk walk = WalkOf(step, tensor);
    const Regularizers regularizers(step, index);
    const Regularize regularize(regularizers, tensor);
    const int type = tensor.accumulator_type;
    // Counted down from the top, so that no update has a micro-step's random bits.
    const uint32_t seed = type == FO_FLOAT32 ? 0 : TensorSeed(~*step.micro_step, tensor.key);
    const bool adds = !(tensor.flags & FO_REPLACES);
    if (tensor.marks) Mark(walk, tensor, share);
    // The gradient of a mean over nothing is NaN, which a factor of 0 would not remove.
    if (adds && regularizers.scale == 0) return {};
    WalkPacks<P>(walk, tensor, share, [&](Place place) FO_LAMBDA {
      Fetched<P> accumulator;
      if (adds) accumulator.Fetch(tensor.accumulator, BytesOf(type), place);
      P sum = regularize.Read<P>(tensor, place);
      if (adds) sum = accumulator.Values(tensor.accumulator, type, place) + sum;
      if (type != FO_FLOAT32) sum = RoundedPack(sum, type, RandomPack<P>(place.offset, seed, 0));
      StoreAccumulator(tensor, place, sum);
    });
    return {};
  }

  static FO_INLINE void Mark(Walk walk, const FoTensor& tensor, Share share) {
    const int64_t row_count = RowCount(tensor);
    if (walk == Walk::kElements) {
      // Every row is present. Whoever holds element i marks row i.
      const int64_t end = share.end < row_count ? share.end : row_count;
      for (int64_t i = share.begin + share.thread; i < end; i += share.threads) tensor.marks[i] = 1;
      return;
    }
    for (int64_t i = share.begin + share.thread; i < share.end; i += share.threads) {
      const int64_t row = tensor.rows[i];
      if (row >= 0 && row < row_count && (i == 0 || tensor.rows[i - 1] != row)) {
        tensor.marks[row] = 1;
      }
    }
  }
};

// A square sum that is not finite becomes a NaN with the tensor's key in its payload. Sums pass
// that on, so the host can name the variable later. tf_fusedopt/_backends/nonfinite.py reads it.
FO_INLINE double Marked(double square_sum, const FoTensor& tensor) {
  constexpr uint64_t kExponent = 0x7ff0000000000000, kMark = 0x7ffa000000000000;
  const bool is_finite = (BitCast<uint64_t>(square_sum) & kExponent) != kExponent;
  return is_finite ? square_sum : BitCast<double>(kMark | static_cast<uint32_t>(tensor.key));
}

// Returns {the gradient's square sum, 0}.
struct Measure {
  static FO_INLINE Walk WalkOf(const FoStep&, const FoTensor& tensor) {
    const bool zero_elsewhere = !(tensor.flags & (FO_PENALIZED | FO_REGULARIZED));
    return tensor.source == FO_SPARSE && zero_elsewhere ? Walk::kEntries : UpdatedPart(tensor);
  }

  template <class P>
  static FO_INLINE Partial Run(const FoStep& step, const FoTensor& tensor, int64_t index,
                               Share share, const Sums&) {
    if (!IsLastMicroStep(step) || !IsActive(step, index)) return {};
    const Regularize regularize(Regularizers(step, index), tensor);
    typename P::SquareSum sum;
    WalkPacks<P>(WalkOf(step, tensor), tensor, share, [&](Place place) FO_LAMBDA {
      sum.Add(regularize.Read<P>(tensor, place), place.count);
    });
    return {Marked(sum.Total(), tensor), 0};
  }
};

// What a rule takes of one pack, all fetched at once.
template <class P, bool kLowPrecision>
struct Operands {
  FO_INLINE Operands(const FoTensor& tensor, Place place, int slot_count, bool with_gradient) {
    if (with_gradient) gradient.Fetch(tensor, place);
    weight.Fetch(tensor, place);
    FO_UNROLL for (int i = 0; i < FO_MAX_SLOTS; ++i) {
      if (i < slot_count) slots[i].Fetch(tensor, i, place);
    }
  }

  FetchedGradient<P> gradient;
  FetchedWeight<P, kLowPrecision> weight;
  FetchedSlot<P, kLowPrecision> slots[FO_MAX_SLOTS];
};

// Returns the square sums {weight, direction}.
template <class Rule, bool kLowPrecision = false>
struct Probe {
  static constexpr int kRead = Rule::kProbing == Probing::kReadOnly ? 0 : kElementSlots<Rule>;
  static constexpr int kMoved = Rule::kProbing == Probing::kAfterFactors ? 0 : kRead;

  static FO_INLINE Walk WalkOf(const FoStep&, const FoTensor& tensor) {
    return UpdatedPart(tensor);
  }

  template <class P>
  static FO_INLINE Partial Run(const FoStep& step, const FoTensor& tensor, int64_t index,
                               Share share, const Sums& sums) {
    return RunWith<P>(MakeRule<Rule>(step, index), Scalars(step, index, sums), tensor, share, sums);
  }

  template <class P>
  static FO_INLINE Partial RunWith(const Rule& rule, const Scalars& scalars, const FoTensor& tensor,
                                   Share share, const Sums&) {
    if (!scalars.is_due || scalars.is_skipped) return {};
    if (Rule::kProbing == Probing::kReadOnly && !scalars.adapts) return {};
    const float decay = scalars.DecayOf(tensor);
    const bool rounds = tensor.weight_type != FO_FLOAT32 && (tensor.flags & FO_ROUNDED_NORM);
    typename P::SquareSum weight_sum, direction_sum;
    const uint32_t seed = TensorSeed(scalars.update_number, tensor.key);
    WalkPacks<P, kLowPrecision>(UpdatedPart(tensor), tensor, share, [&](Place place) FO_LAMBDA {
      const Operands<P, kLowPrecision> operands(tensor, place, kRead, true);
      P g = operands.gradient.Value(tensor, place);
      const P w = operands.weight.Value(tensor, place);
      // Made for each pack, as a GPU needs the registers for the two sums.
      const Regularize regularize(scalars.regularizers, tensor);
      g = scalars.clip(regularize(g, w));
      P slots[FO_MAX_SLOTS];
      FO_UNROLL for (int i = 0; i < kRead; ++i) {
        slots[i] = operands.slots[i].Value(tensor, i, place);
      }
      const Storage<P, kLowPrecision> storage(tensor, place, seed);
      const Probed<P> probed = rule.Probe(w, g, slots, decay);
      FO_UNROLL for (int i = 0; i < kMoved; ++i) storage.StoreSlot(i, slots[i]);
      weight_sum.Add(rounds ? probed.weight.RoundedTo(tensor.weight_type) : probed.weight,
                     place.count);
      direction_sum.Add(probed.direction, place.count);
    });
    return {weight_sum.Total(), direction_sum.Total()};
  }
};

template <class Rule, bool kLowPrecision = false>
struct Apply {
  static constexpr bool kMovesSlots =
      Rule::kProbing == Probing::kNone || Rule::kProbing == Probing::kReadOnly;

  static FO_INLINE Walk WalkOf(const FoStep&, const FoTensor& tensor) {
    return UpdatedPart(tensor);
  }

  template <class P>
  static FO_INLINE Partial Run(const FoStep& step, const FoTensor& tensor, int64_t index,
                               Share share, const Sums& sums) {
    return RunWith<P>(MakeRule<Rule>(step, index), Scalars(step, index, sums), tensor, share, sums);
  }

  template <class P>
  static FO_INLINE Partial RunWith(const Rule& rule, const Scalars& scalars, const FoTensor& tensor,
                                   Share share, const Sums& sums) {
    constexpr bool kReadsGradient = Rule::kProbing != Probing::kMovesSlots;
    if (!scalars.is_due) return {};
    const Walk walk = UpdatedPart(tensor);
    const auto clear_accumulator = [&](Place place) FO_LAMBDA {
      if (tensor.source == FO_ACCUMULATED) StoreAccumulator(tensor, place, P(0.0f));
    };
    if (scalars.is_skipped) {
      if (tensor.source == FO_ACCUMULATED) WalkPacks<P>(walk, tensor, share, clear_accumulator);
      return {};
    }

    const Regularize regularize(scalars.regularizers, tensor);
    const MovingAverage& advance = scalars.advance;
    const bool averages = tensor.average && walk == Walk::kElements;
    PerTensor per_tensor{scalars.DecayOf(tensor), 1};
    if constexpr (Rule::kProbing != Probing::kNone) {
      const Norms norms{sqrt(sums.weight), sqrt(sums.direction), tensor.size, scalars.adapts};
      per_tensor.trust = rule.Trust(norms, per_tensor.decay);
    }
    const bool frozen = scalars.is_frozen;
    const bool moves = !frozen && (!OnlyDecaysWeight(rule) || per_tensor.decay != 0);
    const bool stores_weight = moves || (averages && advance.overwrites());
    const uint32_t seed = TensorSeed(scalars.update_number, tensor.key);

    WalkPacks<P, kLowPrecision>(walk, tensor, share, [&](Place place) FO_LAMBDA {
      const Operands<P, kLowPrecision> operands(tensor, place, SlotCount(rule), kReadsGradient);
      P average = averages ? LoadFloats<P>(tensor.average, place) : P(0.0f);
      P g = kReadsGradient ? operands.gradient.Value(tensor, place) : P(0.0f);
      P w = operands.weight.Value(tensor, place);
      if constexpr (kReadsGradient) g = scalars.clip(regularize(g, w));
      P slots[FO_MAX_SLOTS];
      FO_UNROLL for (int i = 0; i < kElementSlots<Rule>; ++i) {
        slots[i] = i < SlotCount(rule) ? operands.slots[i].Value(tensor, i, place) : P(0.0f);
      }

      if (averages && frozen) average = advance(average, w);
      rule.Update(w, g, slots, per_tensor);

      const Storage<P, kLowPrecision> storage(tensor, place, seed);
      FO_UNROLL for (int i = 0; i < (kMovesSlots ? Rule::kSlots : 0); ++i) {
        if (i < SlotCount(rule)) storage.StoreSlot(i, slots[i]);
      }
      if (averages) {
        if (!frozen) average = advance(average, w);
        StoreFloats(tensor.average, place, average);
        if (advance.overwrites()) w = average;
      }
      if (stores_weight) storage.StoreWeight(w);
      clear_accumulator(place);
    });
    return {};
  }
};

// Advances the averages that Apply did not: of lazy tensors, and of those with no gradient.
struct Average {
  static FO_INLINE Walk WalkOf(const FoStep& step, const FoTensor& tensor) {
    const bool may_be_left = step.active || UpdatedPart(tensor) != Walk::kElements;
    return tensor.average && may_be_left ? Walk::kElements : Walk::kNothing;
  }

  template <class P>
  static FO_INLINE Partial Run(const FoStep& step, const FoTensor& tensor, int64_t index,
                               Share share, const Sums& sums) {
    if (!IsLastMicroStep(step) || IsSkipped(step, sums)) return {};
    if (IsActive(step, index) && UpdatedPart(tensor) == Walk::kElements) return {};
    const MovingAverage advance(step);
    const uint32_t seed = SeedOf(step, tensor);
    WalkElements<P>(tensor, share, [&](Place place) FO_LAMBDA {
      const P average = advance(LoadFloats<P>(tensor.average, place), LoadWeight<P>(tensor, place));
      StoreFloats(tensor.average, place, average);
      if (advance.overwrites()) Storage<P, true>(tensor, place, seed).StoreWeight(average);
    });
    return {};
  }
};

// Apart from Apply, where other threads may still be reading a row's mark.
struct ClearMarks {
  static FO_INLINE Walk WalkOf(const FoStep&, const FoTensor& tensor) {
    return tensor.marks ? Walk::kMarks : Walk::kNothing;
  }

  template <class P>
  static FO_INLINE Partial Run(const FoStep& step, const FoTensor& tensor, int64_t, Share share,
                               const Sums&) {
    if (!IsLastMicroStep(step)) return {};
    for (int64_t i = share.begin + share.thread; i < share.end; i += share.threads) {
      tensor.marks[i] = 0;
    }
    return {};
  }
};

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_PASSES_H_
