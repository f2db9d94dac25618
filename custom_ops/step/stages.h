// The stages around a rule: reading a weight and its gradient, clipping, and the moving average.
// Each reads its scalars from device memory once, and is then applied to pack after pack.
#ifndef FUSEDOPT_STEP_STAGES_H_
#define FUSEDOPT_STEP_STAGES_H_

#include "step/sparse.h"
#include "step/storage.h"

namespace fusedopt {

// Squared norms from the earlier passes. They are float64, where no float32 input overflows.
struct Sums {
  double all_gradients;
  double gradient;
  double weight, direction;  // From the probe.
};

FO_INLINE bool IsFinite(double value) { return value - value == 0; }

FO_INLINE bool ClosesWindow(const FoStep& step) {
  return step.window == 1 || *step.micro_step % step.window == step.window - 1;
}

// Counted from 1. Unsigned, so that the largest count wraps and does not overflow.
FO_INLINE int64_t UpdateNumber(const FoStep& step) {
  return static_cast<uint64_t>(*step.micro_step / step.window) + 1;
}

FO_INLINE bool IsSkipped(const FoStep& step, const Sums& sums) {
  return step.skip_nonfinite && !IsFinite(sums.all_gradients);
}

FO_INLINE bool IsActive(const FoStep& step, int64_t index) {
  return !step.active || step.active[index];
}

FO_INLINE bool MayDecay(const FoStep& step, int64_t index) {
  return !step.exclusions || !step.exclusions[2 * index];
}

FO_INLINE bool MayAdapt(const FoStep& step, int64_t index) {
  return !step.exclusions || !step.exclusions[2 * index + 1];
}

template <class Rule>
FO_INLINE const typename Rule::Hyperparameters& HyperparametersOf(const FoStep& step) {
  return *reinterpret_cast<const typename Rule::Hyperparameters*>(step.settings +
                                                                  FO_HYPERPARAMETERS);
}

FO_INLINE float LearningRate(const FoStep& step, int64_t index) {
  return step.scales ? *step.learning_rate * step.scales[2 * index] : *step.learning_rate;
}

// A rate of 0 would not do: a momentum that holds the rate would go on moving the weight.
FO_INLINE bool IsFrozen(const FoStep& step, int64_t index) {
  return step.scales && step.scales[2 * index] == 0;
}

// One of the optimizer's three kinds of decay.
FO_INLINE float ScaledDecay(const FoStep& step, FoSetting setting, int64_t index) {
  return step.scales ? step.settings[setting] * step.scales[2 * index + 1] : step.settings[setting];
}

FO_INLINE float WeightDecay(const FoStep& step, const FoTensor& tensor, int64_t index) {
  const bool decays = (tensor.flags & FO_DECAYED) && MayDecay(step, index);
  return decays ? ScaledDecay(step, FO_WEIGHT_DECAY, index) : 0;
}

FO_INLINE uint32_t SeedOf(const FoStep& step, const FoTensor& tensor) {
  return TensorSeed(UpdateNumber(step), tensor.key);
}

template <class P>
FO_INLINE P LoadGradient(const FoTensor& tensor, Place place) {
  if (tensor.source == FO_DENSE) {
    return P::Load(tensor.gradient, tensor.gradient_type, place.offset, place.count);
  }
  if (tensor.source == FO_ACCUMULATED) return LoadAccumulator<P>(tensor, place);
  if (tensor.source == FO_SPARSE) return GatherSparse<P>(tensor, place);
  return 0.0f;
}

// Divides a gradient and adds the regularizers. Accumulation leaves the optimizer's own regularizer
// to the update.
class Regularize {
 public:
  FO_INLINE Regularize(const FoStep& step, const FoTensor& tensor, int64_t index) {
    const bool accumulating = step.stage == FO_ACCUMULATE;
    scale_ = 1 / *step.divisor;
    if (tensor.flags & FO_PENALIZED) {
      of_sign_ = step.penalties[2 * index] * scale_;
      of_weight_ = step.penalties[2 * index + 1] * scale_ * 2;
    }
    if (!accumulating && (tensor.flags & FO_REGULARIZED) && MayDecay(step, index)) {
      of_sign_ += ScaledDecay(step, FO_L1, index);
      of_weight_ += ScaledDecay(step, FO_L2, index) * 2;
    }
    has_l1_ = of_sign_ != 0;
    has_l2_ = of_weight_ != 0;
  }

  FO_INLINE bool NeedsWeight() const { return has_l1_ || has_l2_; }

  template <class P>
  FO_INLINE P operator()(P g, P w) const {
    g = g * scale_;
    if (has_l2_) g = g + w * of_weight_;
    if (has_l1_) g = g + Sign(w) * of_sign_;
    return g;
  }

  // For passes that have no other use for the weight.
  template <class P>
  FO_INLINE P Read(const FoTensor& tensor, Place place) const {
    const P g = LoadGradient<P>(tensor, place);
    return NeedsWeight() ? (*this)(g, LoadWeight<P>(tensor, place)) : g * scale_;
  }

 private:
  float scale_, of_sign_ = 0, of_weight_ = 0;
  bool has_l1_, has_l2_;
};

class Clip {
 public:
  FO_INLINE Clip(const FoStep& step, const Sums& sums)
      : kind_(step.clip), limit_(step.settings[FO_CLIP_LIMIT]) {
    if (!(step.settings[FO_CLIP_LIMIT] > 0) || !IsFinite(limit_)) kind_ = FO_CLIP_NONE;
    if (kind_ != FO_CLIP_NORM && kind_ != FO_CLIP_GLOBAL_NORM) return;
    const double norm = sqrt(kind_ == FO_CLIP_NORM ? sums.gradient : sums.all_gradients);
    if (norm <= limit_) {
      kind_ = FO_CLIP_NONE;
      return;
    }
    // As in Keras, an infinite norm gives NaN and not a quiet step of zero.
    const double factor = limit_ / norm + (norm - norm);
    // Two factors, as one would flush to zero for gradients near the largest float32.
    coarse_ = factor < 0x1p-100 ? 0x1p-100f : 1;
    fine_ = factor / coarse_;
  }

  template <class P>
  FO_INLINE P operator()(P g) const {
    if (kind_ == FO_CLIP_NONE) return g;
    return kind_ == FO_CLIP_VALUE ? Clamp(g, limit_) : g * coarse_ * fine_;
  }

 private:
  int kind_;
  float limit_, coarse_ = 1, fine_ = 1;
};

class MovingAverage {
 public:
  FO_INLINE explicit MovingAverage(const FoStep& step) {
    const int64_t t = UpdateNumber(step);
    momentum_ = t == 1 ? 0 : step.settings[FO_EMA_MOMENTUM];
    rate_ = t == 1 ? 1 : 1 - step.settings[FO_EMA_MOMENTUM];
    overwrites_ = step.ema_overwrite_frequency > 0 && t % step.ema_overwrite_frequency == 0;
  }

  FO_INLINE bool overwrites() const { return overwrites_; }

  template <class P>
  FO_INLINE P operator()(P average, P w) const {
    return average * momentum_ + w * rate_;
  }

 private:
  float momentum_, rate_;
  bool overwrites_;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_STAGES_H_
