// Sorts a sparse gradient's rows on the CPU. See step/sort.h.
#include "step/sort.h"

#include <array>
#include <numeric>
#include <vector>

namespace fusedopt {

void SortOnCpu(const RowSort& sort) {
  std::vector<int64_t> order(sort.entries), next_order(sort.entries);
  std::iota(order.begin(), order.end(), 0);
  for (int pass = 0; pass < sort.Passes(); ++pass) {
    std::array<int64_t, kDigits> places{};
    for (int64_t i = 0; i < sort.entries; ++i) ++places[sort.DigitOf(sort.rows[i], pass)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), int64_t{0});
    for (const int64_t entry : order) {
      next_order[places[sort.DigitOf(sort.rows[entry], pass)]++] = entry;
    }
    order.swap(next_order);
  }
  for (int64_t i = 0; i < sort.entries; ++i) {
    sort.order[i] = order[i];
    sort.sorted[i] = sort.rows[order[i]];
  }
}

}  // namespace fusedopt
