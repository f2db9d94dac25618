// The C ABI of the CPU and CUDA kernels. Internal: it may change in any release.
//
// FoStep and its array of FoTensor lie in host memory. Every other pointer in them is memory of the
// device that runs the step. The kernels trust sizes and types: binding/call.h checks those.
#ifndef FUSEDOPT_ABI_H_
#define FUSEDOPT_ABI_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FO_EXPORT __attribute__((visibility("default")))

enum FoType {
  FO_FLOAT32,
  FO_FLOAT16,
  FO_BFLOAT16,
  FO_FLOAT64,
  FO_INT64,
  FO_BOOL,
  FO_INT16,
  FO_UINT8,
  FO_OTHER_TYPE
};

// How a slot is stored. All but the first are rounded stochastically.
enum FoSlotFormat {
  FO_FLOATS,
  FO_HALVES,  // bfloat16
  // "int8", a block-scaled 8-bit float: a code for each element, padded to whole blocks, and then a
  // scale for each block.
  FO_SIGNED_BYTES,
  FO_UNSIGNED_BYTES,
};

// What a 16-bit weight has beside it.
enum FoMasterFormat {
  FO_WHOLE_MASTER,
  FO_REMAINDER,  // int16: the master's bits, less those of the bfloat16 weight.
  FO_NO_MASTER,  // The weight is rounded stochastically.
};

enum FoStage {
  // An infinite divisor adds nothing, whatever the gradient holds.
  FO_ACCUMULATE,  // accumulator += (gradient + layer regularizer) / divisor
  FO_MEASURE,     // Only square_sum is written: for a step that spans several calls.
  FO_UPDATE,      // Unscale, regularize, check, clip, update, average.
  // Top-k compression. Sources are FO_ZERO. For FO_SELECT, a tensor's `weight` is its float32 error
  // feedback. Its first slot is null, or a momentum that is zeroed wherever a value is sent.
  FO_SELECT,   // Moves the `top_k` values of largest magnitude into `packed`, with their indices.
  FO_SCATTER,  // weight -= learning_rate / divisor * each replica's values in `packed`
  // FO_UPDATE on shards of tensors whose other shards lie on other replicas. Between these three,
  // the caller adds up `sums` over the replicas. Sources are FO_DENSE, and no rule is factored.
  FO_MEASURE_SHARDS,  // sums = {gradient, 0}
  FO_PROBE_SHARDS,  // For a trust ratio. Takes those as given_sums, and sums = {weight, direction}.
  FO_APPLY_SHARDS,  // Takes both tables as given_sums, one after the other, and updates.
  // A tensor's `weight` is its float32 error feedback. step/quantization.h has the codes' format.
  // Only `tile_count` tiles from `first_tile` take part. Its factor is the first of its `scales`.
  FO_QUANTIZE,    // weight += gradient * factor / divisor. Its rounded value moves into `packed`.
  FO_DEQUANTIZE,  // values = divisor / factor * the sum of `packed`'s replicas, in their order
};

enum FoClip { FO_CLIP_NONE, FO_CLIP_VALUE, FO_CLIP_NORM, FO_CLIP_GLOBAL_NORM };

// Where a tensor's gradient comes from.
enum FoSource {
  FO_ABSENT,       // No update: only the moving average advances.
  FO_ZERO,         // All zero, but for the regularizers.
  FO_DENSE,        // `gradient`
  FO_SPARSE,       // `gradient` holds one row for each of `rows`.
  FO_ACCUMULATED,  // `accumulator`, which FO_UPDATE clears.
};

enum FoFlag {
  FO_PENALIZED = 1,      // Its layer regularizer is in FoStep::penalties.
  FO_DECAYED = 2,        // FO_WEIGHT_DECAY applies, unless it is excluded.
  FO_REGULARIZED = 4,    // FO_L1 and FO_L2 apply, unless it is excluded.
  FO_LAZY = 8,           // Only the rows in `rows`, or those set in `marks`, are updated.
  FO_ROUNDED_NORM = 16,  // The trust ratio's norm is that of the weight, and not of its master.
  FO_REPLACES = 32,      // FO_ACCUMULATE does not read the accumulator.
};

// Positions in FoStep::settings, which holds the values as the user gave them. A flag is 0 or 1.
enum FoSetting {
  FO_WEIGHT_DECAY,
  FO_CLIP_LIMIT,  // At 0 and at infinity nothing is clipped.
  FO_L1,
  FO_L2,
  FO_EMA_MOMENTUM,
  FO_HYPERPARAMETERS,  // The rule's own, from here on.
};

// The id of the empty rule, which has no slots or hyperparameters: for stages that run no rule.
enum { FO_NO_RULE = -1 };

enum { FO_MAX_SLOTS = 3, FO_BLOCK = 16, FO_SEGMENT = 1 << 16 };

// An entry of `rows` with this value is padding.
#define FO_NO_ROW INT64_MAX

typedef struct FoTensor {
  void* weight;
  void* master;  // Of a 16-bit weight. May be null where no rule moves it.
  void* slots[FO_MAX_SLOTS];
  float* average;     // Null without EMA.
  void* accumulator;  // One of 16 bits is rounded stochastically.
  uint8_t* marks;     // One for each row: has a micro-step had it since the update? May be null.
  const void* gradient;
  const int64_t* rows;  // Ascending. Entries with the same row are summed.
  float* run_sums;      // Null from the caller. See step/sparse.h.
  int64_t size;
  union {
    int64_t row_size;
    int64_t first_tile;  // For codes.
  };
  // The last two axes, or 0. A factored rule's second slot lacks the last, and its third the other.
  // For codes, the matrix is the whole tensor.
  int64_t matrix_rows, columns;
  union {
    int64_t entries;     // The length of `rows`.
    int64_t top_k;       // How many values it sends.
    int64_t tile_count;  // For codes.
  };
  uint8_t weight_type;                 // FoType
  uint8_t gradient_type;               // FoType
  uint8_t source;                      // FoSource
  uint8_t flags;                       // FoFlag
  uint8_t slot_formats[FO_MAX_SLOTS];  // FoSlotFormat. Bytes are not for FO_LAZY.
  uint8_t master_format;               // FoMasterFormat
  uint8_t accumulator_type;            // FoType
  uint8_t bits;                        // Of a code: 2, 4 or 8.
  uint32_t key;                        // Tells its random bits from other tensors'.
} FoTensor;

typedef struct FoStep {
  int32_t stage;  // FoStage
  int32_t rule;   // From fo_find_rule.
  int32_t clip;   // FoClip
  int32_t skip_nonfinite;
  int64_t accumulation_steps;       // Micro-steps per update. Only the last measures and updates.
  int64_t ema_overwrite_frequency;  // 0: never.

  const int64_t* micro_step;  // Counted from 0.
  const float* learning_rate;
  const float* divisor;  // Of the gradient, such as the loss scale times accumulation_steps.
  const double* settings;
  // Each of the next five may be null.
  const float* penalties;          // [tensor_count][2]: the gradient gains p0 * sign(w) + p1 * 2w.
  const uint8_t* exclusions;       // [tensor_count][2]: from decay, from layer adaptation.
  const uint8_t* active;           // [tensor_count]: 0 makes the source FO_ABSENT.
  const double* given_square_sum;  // The whole step's, when other calls hold part of it.
  // [tensor_count][2]: factors on the learning rate, and on FO_WEIGHT_DECAY, FO_L1 and FO_L2.
  // Where the first is 0, the slots advance and the rule leaves the weight as it is.
  const double* scales;

  // Output: the squared norm of the gradient before clipping, or 0 where nothing needs it. It is
  // finite exactly when every element is, and otherwise a NaN that names a tensor (step/passes.h).
  // Null where the result is another array, and may be for FO_ACCUMULATE.
  double* square_sum;

  // [replicas][packed_words]: tensor after tensor, its top-k values and indices
  // (step/compression.h) or its codes. A tensor that is skipped sends zeros.
  uint32_t* packed;
  int64_t replicas;
  int64_t packed_words;
  float* values;  // Tensor after tensor, each padded to a multiple of FO_BLOCK. All is written.

  // Squared norms, [tensor_count][2].
  const double* given_sums;
  double* sums;

  const FoTensor* tensors;
  int64_t tensor_count;
} FoStep;

typedef struct FoRule {
  int32_t id;
  int32_t slots;
  int32_t hyperparameters;
} FoRule;

typedef struct FoError {
  int64_t tensor;  // The one at fault, or -1.
  char message[248];
} FoError;

typedef struct FoThreads {
  int32_t count;
  void* pool;
  void (*schedule)(void* pool, void (*task)(void*), void* argument);
} FoThreads;

// Functions that return int give 0 on success.

// The empty name gives FO_NO_RULE.
FO_EXPORT int fo_find_rule(const char* name, FoRule* rule);

// These two give names with spaces between them, or null for bad input. The text lasts until the
// thread's next call.

// Each entry of FoStep::settings.
FO_EXPORT const char* fo_settings_of(const char* rule);
// One tensor's variables, in the op's order. binding/call.h describes the layout.
FO_EXPORT const char* fo_variables_of(int64_t stage, const char* rule, int64_t layout_word);

// "avx512", "avx2" or "baseline": the best that the CPU has, capped by TF_FUSEDOPT_MAX_ISA. Null
// if that variable holds another word.
FO_EXPORT const char* fo_cpu_instruction_set(void);
// `threads` may be null. A row out of range or out of order fails before anything is written.
FO_EXPORT int fo_cpu_run(const FoStep* step, const FoThreads* threads, FoError* error);

// The rest exists in a CUDA build only. None of it synchronises or allocates.

// The toolkit's version and the architectures compiled, as text. Needs no driver.
FO_EXPORT const char* fo_cuda_build(void);
// Depends on sizes, sources and flags, and on which pointers are null; follows no device pointer.
FO_EXPORT int64_t fo_cuda_scratch_bytes(const FoStep* step);
// `scratch` is 16-byte aligned, in any state. A row out of range is ignored.
FO_EXPORT int fo_cuda_run(const FoStep* step, void* scratch, void* stream, FoError* error);
FO_EXPORT int fo_cuda_copy(void* to, const void* from, int64_t bytes, void* stream, FoError* error);

#ifdef __cplusplus
}
#endif

#endif  // FUSEDOPT_ABI_H_
