// LAMB: Adam's direction, scaled by a trust ratio for each tensor.
#ifndef FUSEDOPT_RULES_LAMB_H_
#define FUSEDOPT_RULES_LAMB_H_

#include "rules/adam.h"

namespace fusedopt {

struct Lamb {
  static constexpr const char* kName = "lamb";
  FO_NAME_SLOTS("momentum velocity");
  FO_NAME_HYPERPARAMETERS(beta_1, beta_2, epsilon, decay_in_trust_ratio);
  static constexpr Probing kProbing = Probing::kMovesSlots;

  FO_INLINE Lamb(const Hyperparameters& hyper, float learning_rate, int64_t t)
      : rate(learning_rate),
        rate_1(1 - hyper.beta_1),
        rate_2(1 - hyper.beta_2),
        epsilon(hyper.epsilon),
        unbias_1(1 / BiasCorrection(rate_1, t)),
        unbias_2(1 / BiasCorrection(rate_2, t)),
        decay_in_trust_ratio(hyper.decay_in_trust_ratio != 0) {}

  template <class V>
  FO_INLINE Probed<V> Probe(V w, V g, V* slots, float decay) const {
    AdvanceMoments(g, slots, rate_1, rate_2);
    return Direct(w, slots, decay);
  }

  FO_INLINE double Trust(Norms norms, float) const {
    return norms.GiveRatio() ? norms.weight / norms.direction : 1;
  }

  // Computes the direction again: storing it would take a buffer as large as the weights.
  template <class V>
  FO_INLINE void Update(V& w, V, V* slots, PerTensor tensor) const {
    const Probed<V> probed = Direct(w, slots, tensor.decay);
    w = probed.weight - probed.direction * (tensor.trust * rate);
  }

  template <class V>
  FO_INLINE Probed<V> Direct(V w, const V* slots, float decay) const {
    const V adam = slots[0] * unbias_1 / (Sqrt(slots[1] * unbias_2) + epsilon);
    if (decay_in_trust_ratio) return {w, adam + w * decay};
    return {Decayed(w, decay, rate), adam};
  }

  float rate, rate_1, rate_2, epsilon, unbias_1, unbias_2;
  bool decay_in_trust_ratio;
};

template <>
inline constexpr bool kIsCommon<Lamb> = true;

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_LAMB_H_
