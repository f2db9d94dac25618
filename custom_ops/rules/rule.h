// What an update rule is. Its arithmetic is written once, over a pack of floats V, and compiled
// for each instruction set and for CUDA.
//
//   struct Rule {
//     static constexpr const char* kName;
//     FO_NAME_SLOTS("momentum velocity");
//     FO_NAME_HYPERPARAMETERS(beta_1, beta_2);  // As in Python. Or FO_NO_HYPERPARAMETERS.
//     static constexpr Probing kProbing;
//
//     Rule(const Hyperparameters&, float learning_rate, int64_t update_number);
//     template <class V> void Update(V& w, V g, V* slots, PerTensor tensor) const;
//
//     // Unless kProbing is kNone:
//     template <class V> Probed<V> Probe(V w, V g, V* slots, float decay) const;
//     double Trust(Norms norms, float decay) const;
//
//     // If kProbing is kAfterFactors:
//     template <class V> V Advanced(V velocity, V mean_square) const;
//   };
//
// V has + - * /, converts from float, and offers Sqrt, Max, Sign and what rules/power.h lists.
// Other code names no rule: it reads kProbing and the traits below, which a rule may specialize.
#ifndef FUSEDOPT_RULES_RULE_H_
#define FUSEDOPT_RULES_RULE_H_

#include <math.h>
#include <stdint.h>
#include <string.h>

// Always inlined: the linker would otherwise keep one copy for all instruction sets.
#ifdef __CUDACC__
#define FO_INLINE __host__ __device__ __forceinline__
#define FO_LAMBDA
#define FO_UNROLL _Pragma("unroll")
#define FO_NO_UNROLL _Pragma("unroll 1")
#else
#define FO_INLINE inline __attribute__((always_inline))
#define FO_LAMBDA __attribute__((always_inline))
#define FO_UNROLL _Pragma("GCC unroll 16")
#define FO_NO_UNROLL
#endif

// Python asks for these names, so their order is written nowhere else.
#define FO_NAME_SLOTS(names)                       \
  static constexpr const char* kSlotNames = names; \
  static constexpr int kSlots = CountWords(kSlotNames)
#define FO_NAME_HYPERPARAMETERS(...)                                \
  static constexpr const char* kHyperparameterNames = #__VA_ARGS__; \
  struct Hyperparameters {                                          \
    double __VA_ARGS__;                                             \
  }
#define FO_NO_HYPERPARAMETERS                             \
  static constexpr const char* kHyperparameterNames = ""; \
  struct Hyperparameters {}

namespace fusedopt {

constexpr int CountWords(const char* text) {
  int count = *text != 0;
  for (; *text; ++text) count += *text == ' ';
  return count;
}

template <class To, class From>
FO_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// A trust ratio needs a pass of its own, the probe, which sums two norms over the tensor.
enum class Probing {
  kNone,
  kReadOnly,    // Probe sees no slots.
  kMovesSlots,  // Probe advances the slots. Update then only reads them, and gets no gradient.
  kMovesSlotsKeepsGradient,  // The same, but Update gets the gradient too.
  kAfterFactors,  // step/factors.h advances the slots. Probe and Update only read the first.
};

// The slots with a value for each element of the weight. They come first.
template <class Rule>
constexpr int kElementSlots = Rule::kProbing == Probing::kAfterFactors ? 1 : Rule::kSlots;

// Where this holds, a weight with no decay need not be written.
template <class Rule>
constexpr bool kOnlyDecaysWeight = false;

// Whether its last slot is no state, but the op's result. Such a rule changes no weight.
template <class Rule>
constexpr bool kReturnsLastSlot = false;

// How many slots may be stored in low precision. They come first, and the rest are float32.
template <class Rule>
constexpr int kLowPrecisionSlots = kElementSlots<Rule>;

// Whether it can update only the rows that a sparse gradient has.
template <class Rule>
constexpr bool kCanBeLazy = true;

// A widely used rule gets a GPU kernel for each format of its state. See cuda/form.h.
template <class Rule>
constexpr bool kIsCommon = false;

struct PerTensor {
  float decay;
  float trust;
};

struct Norms {
  FO_INLINE bool GiveRatio() const { return adapts && weight > 0 && direction > 0; }

  double weight, direction;
  int64_t elements;
  bool adapts;  // It is not excluded from layer adaptation.
};

template <class V>
struct Probed {
  V weight;
  V direction;
};

template <class V>
FO_INLINE V Decayed(V w, float decay, float learning_rate) {
  return decay == 0 ? w : w - w * decay * learning_rate;
}

// By squaring, as pow rounds differently from one maths library to the next.
FO_INLINE double WholePower(double base, int64_t t) {
  double power = 1;
  for (; t > 0; t >>= 1, base *= base) {
    if (t & 1) power *= base;
  }
  return power;
}

FO_INLINE double BiasCorrection(float rate, int64_t t) { return 1 - WholePower(1.0 - rate, t); }

}  // namespace fusedopt

#endif  // FUSEDOPT_RULES_RULE_H_
