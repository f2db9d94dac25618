// A parallel loop on the caller's thread pool.
#ifndef FUSEDOPT_CPU_PARALLEL_H_
#define FUSEDOPT_CPU_PARALLEL_H_

#include <cstdint>
#include <functional>

#include "abi.h"

namespace fusedopt::cpu {

// Runs task(0) to task(count - 1) on the caller and up to `helpers` threads of the pool, with
// denormals flushed on all of them.
//
// The caller waits only for tasks that a helper has begun, never for a helper to start. So it may
// be a thread of that pool, as it is under XLA, and a busy pool cannot stall it.
void ParallelFor(const FoThreads* threads, int64_t helpers, int64_t count,
                 const std::function<void(int64_t)>& task);

}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_CPU_PARALLEL_H_
