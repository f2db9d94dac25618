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

FO_INLINE bool IsLastMicroStep(const FoStep& step) {
  return step.accumulation_steps == 1 ||
         *step.micro_step % step.accumulation_steps == step.accumulation_steps - 1;
}

// Counted from 1. Unsigned, so that the largest count wraps and does not overflow.
FO_INLINE int64_t UpdateNumber(const FoStep& step) {
  return static_cast<uint64_t>(*step.micro_step / step.accumulation_steps) + 1;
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

// A learning rate of 0 would not do: a momentum that includes it would go on moving the weight.
FO_INLINE bool IsFrozen(const FoStep& step, int64_t index) {
  return step.scales && step.scales[2 * index] == 0;
}

// One of the optimizer's three kinds of decay.
FO_INLINE float ScaledDecay(const FoStep& step, FoSetting setting, int64_t index) {
  return step.scales ? step.settings[setting] * step.scales[2 * index + 1] : step.settings[setting];
}

FO_INLINE uint32_t SeedOf(const FoStep& step, const FoTensor& tensor) {
  return TensorSeed(UpdateNumber(step), tensor.key);
}

FO_INLINE bool IsDense(const FoTensor& tensor) {
  return tensor.source == FO_DENSE || tensor.source == FO_ACCUMULATED;
}

// These two are for a tensor that IsDense.
FO_INLINE const void* DenseGradient(const FoTensor& tensor) {
  return tensor.source == FO_DENSE ? tensor.gradient : tensor.accumulator;
}

FO_INLINE int DenseType(const FoTensor& tensor) {
  return tensor.source == FO_DENSE ? tensor.gradient_type : tensor.accumulator_type;
}

template <class P>
class FetchedGradient {
 public:
  FO_INLINE void Fetch(const FoTensor& tensor, Place place) {
    if (IsDense(tensor)) dense_.Fetch(DenseGradient(tensor), BytesOf(DenseType(tensor)), place);
  }

  FO_INLINE P Value(const FoTensor& tensor, Place place) const {
    if (IsDense(tensor)) return dense_.Values(DenseGradient(tensor), DenseType(tensor), place);
    return tensor.source == FO_SPARSE ? GatherSparse<P>(tensor, place) : P(0.0f);
  }

 private:
  Fetched<P> dense_;
};

// The factor on a gradient, and the regularizers that a tensor has if its flags say so.
// Accumulation leaves the optimizer's own regularizer to the update.
struct Regularizers {
  FO_INLINE Regularizers(const FoStep& step, int64_t index) : scale(1 / *step.divisor) {
    if (step.penalties) {
      layer_of_sign = step.penalties[2 * index] * scale;
      layer_of_weight = step.penalties[2 * index + 1] * scale * 2;
    }
    if (step.stage != FO_ACCUMULATE && MayDecay(step, index)) {
      of_sign = ScaledDecay(step, FO_L1, index);
      of_weight = ScaledDecay(step, FO_L2, index) * 2;
    }
  }

  float scale, layer_of_sign = 0, layer_of_weight = 0, of_sign = 0, of_weight = 0;
};

// Divides a gradient and adds the regularizers.
class Regularize {
 public:
  FO_INLINE Regularize(const Regularizers& all, const FoTensor& tensor) : scale_(all.scale) {
    if (tensor.flags & FO_PENALIZED) {
      of_sign_ = all.layer_of_sign, of_weight_ = all.layer_of_weight;
    }
    if (tensor.flags & FO_REGULARIZED) of_sign_ += all.of_sign, of_weight_ += all.of_weight;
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
    FetchedGradient<P> gradient;
    gradient.Fetch(tensor, place);
    if (!NeedsWeight()) return gradient.Value(tensor, place) * scale_;
    FetchedWeight<P> weight;
    weight.Fetch(tensor, place);
    const P g = gradient.Value(tensor, place);
    return (*this)(g, weight.Value(tensor, place));
  }

 private:
  float scale_, of_sign_ = 0, of_weight_ = 0;
  bool has_l1_, has_l2_;
};

class Clip {
 public:
  FO_INLINE Clip(const FoStep& step, const Sums& sums) : limit_(step.settings[FO_CLIP_LIMIT]) {
    if (!(step.settings[FO_CLIP_LIMIT] > 0) || !IsFinite(limit_)) return;
    clamps_ = step.clip == FO_CLIP_VALUE;
    if (step.clip != FO_CLIP_NORM && step.clip != FO_CLIP_GLOBAL_NORM) return;
    const double norm = sqrt(step.clip == FO_CLIP_NORM ? sums.gradient : sums.all_gradients);
    if (norm <= limit_) return;
    scales_ = true;
    // As in Keras, an infinite norm gives NaN and not a quiet step of zero.
    const double factor = limit_ / norm + (norm - norm);
    // Two factors, as one would flush to zero for gradients near the largest float32.
    coarse_ = factor < 0x1p-100 ? 0x1p-100f : 1;
    fine_ = factor / coarse_;
  }

  template <class P>
  FO_INLINE P operator()(P g) const {
    if (scales_) return g * coarse_ * fine_;
    return clamps_ ? Clamp(g, limit_) : g;
  }

 private:
  float limit_, coarse_ = 1, fine_ = 1;
  bool scales_ = false, clamps_ = false;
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

// What the probe and the update of one tensor take from the step. It is float64 work, which a GPU
// does once for each tensor and not in each thread.
struct Scalars {
  FO_INLINE Scalars(const FoStep& step, int64_t index, const Sums& sums)
      : regularizers(step, index),
        clip(step, sums),
        advance(step),
        weight_decay(MayDecay(step, index) ? ScaledDecay(step, FO_WEIGHT_DECAY, index) : 0),
        update_number(UpdateNumber(step)),
        is_due(IsLastMicroStep(step) && IsActive(step, index)),
        is_skipped(IsSkipped(step, sums)),
        is_frozen(IsFrozen(step, index)),
        adapts(MayAdapt(step, index)) {}

  FO_INLINE float DecayOf(const FoTensor& tensor) const {
    return tensor.flags & FO_DECAYED ? weight_decay : 0;
  }

  Regularizers regularizers;
  Clip clip;
  MovingAverage advance;
  float weight_decay;
  uint32_t update_number;  // Its lower bits, for the seeds.
  bool is_due, is_skipped, is_frozen, adapts;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_STEP_STAGES_H_
