// Top-k compression, FO_SELECT and FO_SCATTER, on the CPU.
//
// A sample gives a threshold that a few more than k elements pass. One pass collects those, and the
// choice among them is exact. So the sample decides the time, and never the result.
#include "cpu/compression.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "cpu/parallel.h"
#include "step/compression.h"

namespace fusedopt::cpu {
namespace {

// A candidate is an index, and below it a magnitude. Lists of them ascend.
using Candidates = std::vector<uint64_t>;

uint64_t Candidate(int64_t index, float value) {
  return static_cast<uint64_t>(index) << 32 | Magnitude(value);
}

constexpr int64_t kScanChunkElements = 1 << 18;
constexpr int64_t kValuesPerShare = 4096;
constexpr int64_t kLeastSamples = 1024, kElementsPerSample = 512;

uint32_t KthLargest(std::vector<uint32_t>& magnitudes, int64_t k) {
  const auto kth = magnitudes.begin() + (k - 1);
  std::nth_element(magnitudes.begin(), kth, magnitudes.end(), std::greater<>());
  return *kth;
}

uint32_t GuessThreshold(const FoTensor& tensor) {
  const int64_t count = std::max(kLeastSamples, tensor.size / kElementsPerSample);
  const double expected = 1.0 * count * tensor.top_k / tensor.size;
  // Four deviations of room: a guess that is too high costs a second pass.
  const int64_t rank = expected + 4 * std::sqrt(expected) + 4;
  if (rank > count || tensor.size <= count) return 0;
  std::vector<uint32_t> samples(count);
  for (int64_t i = 0; i < count; ++i) {
    // Multiples of the golden ratio, which fall in step with no row length.
    const uint64_t fraction = i * 0x9e3779b97f4a7c15ull >> 32;
    samples[i] = Magnitude(ErrorFeedback(tensor)[fraction * tensor.size >> 32]);
  }
  return KthLargest(samples, rank);
}

constexpr int kLine = 16;

bool AnyAbove(const float* line, int32_t threshold) {
  typedef int32_t Words __attribute__((vector_size(16)));
  Words found{};
  FO_UNROLL for (int i = 0; i < kLine; i += 4) {
    Words words;
    memcpy(&words, line + i, sizeof(words));
    found |= (words & 0x7fffffff) > threshold;
  }
  uint64_t halves[2];
  memcpy(halves, &found, sizeof(halves));
  return (halves[0] | halves[1]) != 0;
}

Candidates CollectAbove(const float* values, int64_t begin, int64_t end, uint32_t threshold) {
  Candidates found;
  for (int64_t line = begin; line < end; line += kLine) {
    if (line + kLine <= end && !AnyAbove(values + line, threshold)) continue;
    uint64_t kept[kLine];
    int count = 0;
    for (int64_t i = line; i < std::min(line + kLine, end); ++i) {
      kept[count] = Candidate(i, values[i]);
      count += Magnitude(values[i]) > threshold;
    }
    found.insert(found.end(), kept, kept + count);
  }
  return found;
}

void KeepLargest(const Candidates& above, int64_t k, uint64_t* chosen) {
  std::vector<uint32_t> magnitudes(above.begin(), above.end());
  const uint32_t least = KthLargest(magnitudes, k);
  int64_t ties = std::count(magnitudes.begin(), magnitudes.begin() + k, least);
  for (const uint64_t candidate : above) {
    const uint32_t magnitude = candidate;
    if (magnitude > least || (magnitude == least && ties-- > 0)) *chosen++ = candidate;
  }
}

// Fails if fewer than k elements reach the threshold, which cannot happen at 0.
bool Choose(const FoTensor& tensor, const Candidates& above, uint32_t threshold, uint64_t* chosen) {
  const size_t k = tensor.top_k;
  if (above.size() >= k) {
    KeepLargest(above, k, chosen);
    return true;
  }
  const float* values = ErrorFeedback(tensor);
  Candidates ties;
  for (int64_t i = 0; i < tensor.size && above.size() + ties.size() < k; ++i) {
    if (Magnitude(values[i]) == threshold) ties.push_back(Candidate(i, values[i]));
  }
  std::merge(above.begin(), above.end(), ties.begin(), ties.end(), chosen);
  return above.size() + ties.size() == k;
}

void WriteTopK(const FoTensor& tensor, const Candidates& chosen, uint32_t* words) {
  for (const uint64_t candidate : chosen) *words++ = TakeValue(tensor, candidate >> 32);
  for (int64_t base = FO_SEGMENT; base < tensor.size; base += FO_SEGMENT) {
    *words++ = std::lower_bound(chosen.begin(), chosen.end(), Candidate(base, 0)) - chosen.begin();
  }
}

struct Part {
  int64_t tensor, begin, end;
};

// Each tensor's place among a replica's words, and the parts that it is cut into.
struct Cut {
  Cut(const FoStep& step, int64_t (*part_size)(const FoTensor&)) {
    for (int64_t index = 0; index < step.tensor_count; ++index) {
      const FoTensor& tensor = step.tensors[index];
      if (tensor.top_k > 0 && TakesPart(step, index)) {
        for (int64_t begin = 0, size = part_size(tensor); begin < tensor.size; begin += size) {
          parts.push_back({index, begin, std::min(begin + size, tensor.size)});
        }
        elements += tensor.size;
      }
      first_part.push_back(parts.size());
      first_word.push_back(first_word.back() + WordsOfTopK(tensor.size, tensor.top_k));
    }
  }

  std::vector<Part> parts;
  std::vector<int64_t> first_part{0}, first_word{0};
  int64_t elements = 0;
};

}  // namespace

void Select(const FoStep& step, const FoThreads* threads) {
  const Cut cut(step, [](const FoTensor&) { return kScanChunkElements; });
  const int64_t helpers = cut.elements / kScanChunkElements;
  const auto has_parts = [&](int64_t i) { return cut.first_part[i] < cut.first_part[i + 1]; };

  std::vector<uint32_t> thresholds(step.tensor_count);
  ParallelFor(threads, helpers, step.tensor_count, [&](int64_t i) {
    if (has_parts(i)) thresholds[i] = GuessThreshold(step.tensors[i]);
  });
  std::vector<Candidates> found(cut.parts.size());
  ParallelFor(threads, helpers, found.size(), [&](int64_t i) {
    const auto [index, begin, end] = cut.parts[i];
    found[i] = CollectAbove(ErrorFeedback(step.tensors[index]), begin, end, thresholds[index]);
  });
  ParallelFor(threads, helpers, step.tensor_count, [&](int64_t index) {
    const FoTensor& tensor = step.tensors[index];
    uint32_t* words = step.packed + cut.first_word[index];
    if (!has_parts(index)) {
      std::fill(words, step.packed + cut.first_word[index + 1], 0);
      return;
    }
    Candidates above, chosen(tensor.top_k);
    for (int64_t i = cut.first_part[index]; i < cut.first_part[index + 1]; ++i) {
      above.insert(above.end(), found[i].begin(), found[i].end());
    }
    if (!Choose(tensor, above, thresholds[index], chosen.data())) {
      Choose(tensor, CollectAbove(ErrorFeedback(tensor), 0, tensor.size, 0), 0, chosen.data());
    }
    WriteTopK(tensor, chosen, words);
  });
}

void Scatter(const FoStep& step, const FoThreads* threads) {
  const Cut cut(step, [](const FoTensor& tensor) {
    return tensor.size / (tensor.top_k / kValuesPerShare + 1) + 1;
  });
  const int64_t helpers = step.replicas * step.packed_words / kValuesPerShare;
  ParallelFor(threads, helpers, cut.parts.size(), [&](int64_t i) {
    const auto [index, begin, end] = cut.parts[i];
    for (int64_t replica = 0; replica < step.replicas; ++replica) {
      ScatterReplica(step, step.tensors[index], index, cut.first_word[index], replica,
                     {begin, end, 0, 1});
    }
  });
}

}  // namespace fusedopt::cpu
