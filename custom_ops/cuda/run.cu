// Runs a step on a GPU: the order of the launches, and the scratch between them.
#include <algorithm>
#include <string>

#include "cuda/any_rule.h"
#include "cuda/compression.h"
#include "cuda/kernels.h"
#include "cuda/plan.h"
#include "cuda/quantization.h"
#include "cuda/run_sums.h"
#include "cuda/stream.h"
#include "rules/registry.h"
#include "step/factors.h"

namespace fusedopt::cuda {
namespace {

// The scratch is an array of Partial: two for each tensor, then one for each chunk of a pass.
// The sums of sparse runs follow it.
int64_t ScratchPartials(const FoStep& step) {
  int64_t chunks = 0;
  if (NeedsMeasure(step)) chunks = Plan(step, Measure::WalkOf).chunk_count();
  AllRules::Visit(step.rule, [&](auto tag) {
    using Rule = typename decltype(tag)::Type;
    if constexpr (Rule::kProbing != Probing::kNone) {
      if (step.stage != FO_UPDATE && step.stage != FO_PROBE_PIECES) return;
      chunks = std::max(chunks, Plan(step, Probe<Rule>::WalkOf).chunk_count());
    }
  });
  return 2 * step.tensor_count + chunks;
}

class Runner {
 public:
  Runner(const FoStep& step, Partial* scratch, Stream& stream)
      : step_(step),
        tensors_(WithRunSums(step, scratch + ScratchPartials(step), stream)),
        stream_(stream),
        measured_(scratch),
        probed_(scratch + step.tensor_count),
        workspace_{scratch + 2 * step.tensor_count, nullptr, nullptr} {
    step_.tensors = tensors_.data();
    // The passes read it from memory. Where it is not the result, this part of the scratch is free.
    if (!step_.square_sum) step_.square_sum = &probed_->first;
  }

  void RunOnPieces() {
    Partial* const sums = reinterpret_cast<Partial*>(step_.sums);
    const Partial* const given = reinterpret_cast<const Partial*>(step_.given_sums);
    stream_.Launch(WriteSquareSum, 1, kThreads, step_, workspace_.partials, int64_t{0});
    if (step_.stage == FO_MEASURE_PIECES) {
      SumByTensor(LaunchPass<Measure>(), sums);
      return;
    }
    workspace_.measured = given;
    AllRules::Visit(step_.rule, [&](auto tag) {
      using Rule = typename decltype(tag)::Type;
      if (step_.stage == FO_APPLY_PIECES) {
        workspace_.probed = given + step_.tensor_count;
        LaunchPass<Apply<Rule>>();
      } else if constexpr (Rule::kProbing != Probing::kNone) {
        SumByTensor(LaunchPass<Probe<Rule>>(), sums);
      } else {
        SumByTensor(Plan(step_, [](const FoStep&, const FoTensor&) { return Walk::kNothing; }),
                    sums);
      }
    });
  }

  void Run() {
    const int64_t partials = NeedsMeasure(step_) ? MeasureGradients() : 0;
    stream_.Launch(WriteSquareSum, 1, kThreads, step_, workspace_.partials, partials);
    if (step_.stage == FO_ACCUMULATE) LaunchPass<Accumulate>();
    if (step_.stage == FO_SCATTER) Scatter(step_, stream_);
    if (step_.stage != FO_UPDATE) return;

    AllRules::Visit(step_.rule, [&](auto tag) { Update<typename decltype(tag)::Type>(); });
    LaunchGeneral<Average>();
    LaunchGeneral<ClearMarks>();
  }

 private:
  // Returns the number of partials that it leaves.
  int64_t MeasureGradients() {
    const Plan plan = LaunchPass<Measure>();
    if (step_.stage == FO_UPDATE && step_.clip == FO_CLIP_NORM) {
      workspace_.measured = SumByTensor(plan, measured_);
    }
    return plan.chunk_count();
  }

  template <class Rule>
  void Update() {
    if constexpr (Rule::kProbing == Probing::kAfterFactors) {
      LaunchGeneral<AdvanceRows>();
      LaunchGeneral<SumBands>();
      LaunchGeneral<AdvanceColumns>();
      LaunchGeneral<MultiplyFactors>();
    }
    if constexpr (Rule::kProbing != Probing::kNone) {
      workspace_.probed = SumByTensor(LaunchPass<Probe<Rule>>(), probed_);
    }
    LaunchPass<Apply<Rule>>();
  }

  template <class Pass>
  Plan LaunchPass() {
    Plan plan(step_, Pass::WalkOf);
    LaunchForm<Pass, Form::kPlain>(plan, FormOf<Pass>);
    LaunchForm<Pass, Form::kDense>(plan, FormOf<Pass>);
    LaunchForm<typename General<Pass>::Type, Form::kGeneral>(plan, FormOf<Pass>);
    return plan;
  }

  // For a pass that dense tensors seldom take, or that gains nothing by their alignment.
  template <class Pass>
  void LaunchGeneral() {
    const auto general = [](const FoTensor&) { return Form::kGeneral; };
    LaunchForm<Pass, Form::kGeneral>(Plan(step_, Pass::WalkOf), general);
  }

  template <class Pass, Form kForm>
  void LaunchForm(const Plan& plan, Form (*form_of)(const FoTensor&)) {
    const auto takes = [&](const FoTensor& each) { return form_of(each) == kForm; };
    plan.ForEachBatch(takes, [&](const Batch& batch, unsigned blocks) {
      stream_.Launch(RunPass<Pass, kForm>, blocks, kThreads, step_, workspace_, batch);
    });
  }

  const Partial* SumByTensor(const Plan& plan, Partial* sums) {
    plan.ForEachSegments([&](const Segments& segments, int64_t first, unsigned tensors) {
      stream_.Launch(SumEachTensor, tensors, kThreads, segments, workspace_.partials, sums + first);
    });
    return sums;
  }

  FoStep step_;
  const std::vector<FoTensor> tensors_;
  Stream& stream_;
  Partial* const measured_;
  Partial* const probed_;
  Workspace workspace_;
};

}  // namespace
}  // namespace fusedopt::cuda

const char* fo_cuda_build(void) {
  static const std::string text = "CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
                                  std::to_string(CUDART_VERSION % 1000 / 10) + " for " FO_TARGETS;
  return text.c_str();
}

int64_t fo_cuda_scratch_bytes(const FoStep* step) {
  if (step->stage == FO_SELECT) return fusedopt::cuda::SelectScratchBytes(*step);
  if (step->stage >= FO_QUANTIZE) return 0;
  int64_t partials = fusedopt::cuda::ScratchPartials(*step);
  for (int64_t i = 0; i < step->tensor_count; ++i) {
    partials += fusedopt::cuda::RunSumPartials(step->tensors[i]);
  }
  return partials * sizeof(fusedopt::Partial);
}

int fo_cuda_run(const FoStep* step, void* scratch, void* stream, FoError* error) {
  fusedopt::cuda::Stream queue(stream, error);
  if (step->stage == FO_SELECT) {
    fusedopt::cuda::Select(*step, scratch, queue);
  } else if (step->stage >= FO_QUANTIZE) {
    fusedopt::cuda::RunCodec(*step, queue);
  } else {
    fusedopt::cuda::Runner runner(*step, static_cast<fusedopt::Partial*>(scratch), queue);
    step->stage >= FO_MEASURE_PIECES ? runner.RunOnPieces() : runner.Run();
  }
  return queue.Close();
}

int fo_cuda_copy(void* to, const void* from, int64_t bytes, void* stream, FoError* error) {
  fusedopt::cuda::Stream queue(stream, error);
  queue.Copy(to, from, bytes);
  return queue.Close();
}
