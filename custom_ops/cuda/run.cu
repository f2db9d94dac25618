// Runs a step on a GPU: the order of the launches, and the scratch between them.
#include <algorithm>
#include <functional>
#include <string>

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

bool RunsRule(const FoStep& step) {
  return step.stage == FO_UPDATE || step.stage == FO_PROBE_SHARDS || step.stage == FO_APPLY_SHARDS;
}

// The scratch is an array of Partial: two for each tensor, then room to prepare each tensor, then
// one for each chunk of a pass. The sums of sparse runs follow it.
int64_t TensorPartials(const FoStep& step) {
  return step.tensor_count * (2 + (RunsRule(step) ? sizeof(Prepared) / sizeof(Partial) : 0));
}

int64_t ScratchPartials(const FoStep& step) {
  int64_t chunks = 0;
  if (NeedsMeasure(step)) chunks = Plan(step, Measure::WalkOf).chunk_count();
  AllRules::Visit(step.rule, [&](auto tag) {
    using Rule = typename decltype(tag)::Type;
    if constexpr (Rule::kProbing != Probing::kNone) {
      if (step.stage != FO_UPDATE && step.stage != FO_PROBE_SHARDS) return;
      chunks = std::max(chunks, Plan(step, Probe<Rule>::WalkOf).chunk_count());
    }
  });
  return TensorPartials(step) + chunks;
}

class Runner {
 public:
  Runner(const FoStep& step, Partial* scratch, Stream& stream)
      : step_(step),
        tensors_(WithRunSums(step, scratch + ScratchPartials(step), stream)),
        stream_(stream),
        measured_(scratch),
        probed_(scratch + step.tensor_count),
        workspace_{scratch + TensorPartials(step), nullptr, nullptr, nullptr} {
    if (RunsRule(step)) {
      workspace_.prepared = reinterpret_cast<Prepared*>(scratch + 2 * step.tensor_count);
    }
    step_.tensors = tensors_.data();
    // The passes read it from memory. Where it is not the result, this part of the scratch is free.
    if (!step_.square_sum) step_.square_sum = &probed_->first;
  }

  void RunOnShards() {
    Partial* const sums = reinterpret_cast<Partial*>(step_.sums);
    const Partial* const given = reinterpret_cast<const Partial*>(step_.given_sums);
    if (RunsRule(step_)) workspace_.measured = given;
    stream_.Launch(Prepare, 1, kThreads, step_, workspace_, int64_t{0});
    if (step_.stage == FO_MEASURE_SHARDS) {
      SumByTensor(LaunchPass<Measure>(), sums);
      return;
    }
    AllRules::Visit(step_.rule, [&](auto tag) {
      using Rule = typename decltype(tag)::Type;
      if (step_.stage == FO_APPLY_SHARDS) {
        workspace_.probed = given + step_.tensor_count;
        LaunchPass<Apply<Rule, true>>();
      } else if constexpr (Rule::kProbing != Probing::kNone) {
        SumByTensor(LaunchPass<Probe<Rule, true>>(), sums);
      } else {
        SumByTensor(Plan(step_, [](const FoStep&, const FoTensor&) { return Walk::kNothing; }),
                    sums);
      }
    });
  }

  void Run() {
    const int64_t partials = NeedsMeasure(step_) ? MeasureGradients() : 0;
    stream_.Launch(Prepare, 1, kThreads, step_, workspace_, partials);
    if (step_.stage == FO_ACCUMULATE) LaunchPass<Accumulate>();
    if (step_.stage == FO_SCATTER) Scatter(step_, stream_);
    if (step_.stage != FO_UPDATE) return;

    AllRules::Visit(step_.rule, [&](auto tag) { Update<typename decltype(tag)::Type>(); });
    LaunchGeneral<Average>();
    LaunchGeneral<ClearMarks>();
  }

 private:
  using Kernel = void (*)(FoStep, Workspace, Batch);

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
      LaunchGeneral<AdvanceRows<Rule>>();
      LaunchGeneral<SumBands>();
      LaunchGeneral<AdvanceColumns<Rule>>();
      LaunchGeneral<MultiplyFactors>();
    }
    if constexpr (Rule::kProbing != Probing::kNone) {
      workspace_.probed = SumByTensor(LaunchPass<Probe<Rule, true>>(), probed_);
    }
    LaunchPass<Apply<Rule, true>>();
  }

  template <class Pass>
  Plan LaunchPass() {
    Plan plan(step_, Pass::WalkOf);
    LaunchFast<Pass>(plan, FastFormsOf<typename RuleOf<Pass>::Type>{});
    LaunchChunks(RunPass<typename WithAnyRule<Pass>::Type, General>, plan, [&](int64_t index) {
      return Plan::Range{plan.FastChunks(index), plan.Chunks(index)};
    });
    return plan;
  }

  template <class Pass, class... Forms>
  void LaunchFast(const Plan& plan, FormList<Forms...> forms) {
    const Kernel kernels[] = {RunPass<Pass, Forms>...};
    for (int position = 0; position < int{sizeof...(Forms)}; ++position) {
      LaunchChunks(kernels[position], plan, [&](int64_t index) {
        const bool takes = forms.PositionOf(step_.tensors[index]) == position;
        return Plan::Range{0, takes ? plan.FastChunks(index) : 0};
      });
    }
  }

  // For a pass that dense tensors seldom take, or that gains nothing by their alignment.
  template <class Pass>
  void LaunchGeneral() {
    const Plan plan(step_, Pass::WalkOf);
    LaunchChunks(RunPass<Pass, General>, plan,
                 [&](int64_t index) { return Plan::Range{0, plan.Chunks(index)}; });
  }

  void LaunchChunks(Kernel kernel, const Plan& plan,
                    const std::function<Plan::Range(int64_t)>& range_of) {
    plan.ForEachBatch(range_of, [&](const Batch& batch, unsigned blocks) {
      stream_.Launch(kernel, blocks, kThreads, step_, workspace_, batch);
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
    step->stage >= FO_MEASURE_SHARDS ? runner.RunOnShards() : runner.Run();
  }
  return queue.Close();
}

int fo_cuda_copy(void* to, const void* from, int64_t bytes, void* stream, FoError* error) {
  fusedopt::cuda::Stream queue(stream, error);
  queue.Copy(to, from, bytes);
  return queue.Close();
}
