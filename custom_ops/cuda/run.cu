// Runs a step on a GPU: the order of the launches, and the scratch between them.
#include <algorithm>
#include <string>

#include "cuda/any_rule.h"
#include "cuda/compression.h"
#include "cuda/kernels.h"
#include "cuda/plan.h"
#include "cuda/stream.h"
#include "rules/registry.h"
#include "step/factors.h"

namespace fusedopt::cuda {
namespace {

// The scratch is an array of Partial: two for each tensor, then one for each chunk of a pass.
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
        stream_(stream),
        measured_(scratch),
        probed_(scratch + step.tensor_count),
        workspace_{scratch + 2 * step.tensor_count, nullptr, nullptr} {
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
    LaunchPass<Average>();
    LaunchPass<ClearMarks>();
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
      LaunchUnaligned<AdvanceRows>();
      LaunchUnaligned<SumBands>();
      LaunchUnaligned<AdvanceColumns>();
      LaunchUnaligned<MultiplyFactors>();
    }
    if constexpr (Rule::kProbing != Probing::kNone) {
      workspace_.probed = SumByTensor(LaunchPass<Probe<Rule>>(), probed_);
    }
    LaunchPass<Apply<Rule>>();
  }

  template <class Pass>
  Plan LaunchPass() {
    Plan plan(step_, Pass::WalkOf);
    using AnyPass = typename General<Pass>::Type;
    LaunchForm<Pass, Form::kPlain>(plan);
    LaunchForm<Pass, Form::kDense>(plan);
    LaunchForm<AnyPass, Form::kGeneral>(plan);
    if constexpr (kHasNarrowCopy<Pass>) LaunchForm<AnyPass, Form::kNarrow>(plan);
    return plan;
  }

  template <class Pass>
  void LaunchUnaligned() {
    LaunchForm<Pass, Form::kGeneral>(Plan(step_, Pass::WalkOf), true);
  }

  template <class Pass, Form kForm>
  void LaunchForm(const Plan& plan, bool takes_all = false) {
    using Copy = std::conditional_t<kForm == Form::kNarrow, typename ForNarrow<Pass>::Type, Pass>;
    const auto takes = [&](const FoTensor& each) {
      return takes_all || FormOf<Pass>(each) == kForm;
    };
    plan.ForEachBatch(takes, [&](const Batch& batch, unsigned blocks) {
      stream_.Launch(RunPass<Copy, kForm>, blocks, kThreads, step_, workspace_, batch);
    });
  }

  const Partial* SumByTensor(const Plan& plan, Partial* sums) {
    plan.ForEachSegments([&](const Segments& segments, int64_t first, unsigned tensors) {
      stream_.Launch(SumEachTensor, tensors, kThreads, segments, workspace_.partials, sums + first);
    });
    return sums;
  }

  FoStep step_;
  Stream& stream_;
  Partial* const measured_;
  Partial* const probed_;
  Workspace workspace_;
};

std::string DescribeBuild() {
  std::string text = "CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
                     std::to_string(CUDART_VERSION % 1000 / 10) + " for";
  for (const int architecture : {__CUDA_ARCH_LIST__}) {
    text += " sm_" + std::to_string(architecture / 10);
  }
  return text;
}

}  // namespace
}  // namespace fusedopt::cuda

const char* fo_cuda_build(void) {
  static const std::string text = fusedopt::cuda::DescribeBuild();
  return text.c_str();
}

int64_t fo_cuda_scratch_bytes(const FoStep* step) {
  if (step->stage == FO_SELECT) return fusedopt::cuda::SelectScratchBytes(*step);
  return fusedopt::cuda::ScratchPartials(*step) * sizeof(fusedopt::Partial);
}

int fo_cuda_run(const FoStep* step, void* scratch, void* stream, FoError* error) {
  fusedopt::cuda::Stream queue(stream, error);
  if (step->stage == FO_SELECT) {
    fusedopt::cuda::Select(*step, scratch, queue);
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
