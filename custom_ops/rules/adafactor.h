// Adafactor: keeps a matrix's second moment as one value for each row and each column.
#ifndef FUSEDOPT_RULES_ADAFACTOR_H_
#define FUSEDOPT_RULES_ADAFACTOR_H_

#include "rules/power.h"

namespace fusedopt {

// With kFactored, step/factors.h has filled the velocity from the other two slots.
template <bool kFactored>
struct Adafactor {
  static constexpr const char* kName = kFactored ? "factored_adafactor" : "adafactor";
  FO_NAME_SLOTS(kFactored ? "velocity row_velocity column_velocity" : "velocity");
  FO_NAME_HYPERPARAMETERS(beta_2_decay, epsilon_1, epsilon_2, clip_threshold, relative_step);
  static constexpr Probing kProbing =
      kFactored ? Probing::kAfterFactors : Probing::kMovesSlotsKeepsGradient;

  FO_INLINE Adafactor(const Hyperparameters& hyper, float learning_rate, int64_t t)
      : rate(learning_rate),
        capped_rate(learning_rate),
        share(Power<float>(t, hyper.beta_2_decay)),
        epsilon_1(hyper.epsilon_1),
        epsilon_2(hyper.epsilon_2),
        threshold(hyper.clip_threshold) {
    const float cap = 1 / sqrtf(t);
    if (hyper.relative_step != 0 && cap < rate) capped_rate = cap;
  }

  template <class V>
  FO_INLINE V Advanced(V velocity, V mean_square) const {
    return velocity * (1 - share) + (mean_square + epsilon_1) * share;
  }

  template <class V>
  FO_INLINE Probed<V> Probe(V w, V g, V* slots, float decay) const {
    if constexpr (!kFactored) slots[0] = Advanced(slots[0], g * g);
    return {Decayed(w, decay, rate), Direction(g, slots[0])};
  }

  FO_INLINE double Trust(Norms norms, float) const {
    const double root = sqrt(static_cast<double>(norms.elements));
    const double weight = norms.weight / root, excess = norms.direction / root / threshold;
    return (weight < epsilon_2 ? epsilon_2 : weight) / (excess <= 1 ? 1 : excess);
  }

  template <class V>
  FO_INLINE void Update(V& w, V g, V* slots, PerTensor tensor) const {
    w = Decayed(w, tensor.decay, rate) - Direction(g, slots[0]) * (tensor.trust * capped_rate);
  }

  // Where a row and a column without any gradient cross, the velocity underflows to 0.
  template <class V>
  static FO_INLINE V Direction(V g, V velocity) {
    return g / Sqrt(Max(V(0x1p-126f), velocity));
  }

  float rate, capped_rate, share, epsilon_1, epsilon_2, threshold;
};

// Its factors and its root mean squares are over the whole tensor.
template <bool kFactored>
constexpr bool kCanBeLazy<Adafactor<kFactored>> = false;

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_ADAFACTOR_H_
