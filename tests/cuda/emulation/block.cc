// Compiled without sanitizers, which would take the jumps between stacks for faults. The jumps are
// the compiler's own, since swapcontext makes a system call each time.
#include "block.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx;

namespace {

constexpr unsigned kWarpSize = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;

enum class State { kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  void* jump[5];
  bool exists;
  State state;
  unsigned long long offered, received;
  unsigned mask;
  unsigned distance;  // Wraps around for a shuffle up.
};

Fiber fibers[kMaxThreads];
void* scheduler[5];
const std::function<void()>* body;

[[noreturn]] void Fail(const char* problem) {
  std::fprintf(stderr, "emulation: %s, in block %u\n", problem, blockIdx.x);
  std::abort();
}

[[noreturn]] __attribute__((noinline)) void Jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void Yield(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  if (!__builtin_setjmp(self.jump)) Jump(scheduler);
}

void RunFiber() {
  for (;;) {
    (*body)();
    Yield(State::kDone);
  }
}

__attribute__((noinline)) void Start() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, RunFiber, 0);
  setcontext(&context);
}

__attribute__((noinline)) void Resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (fibers[thread].exists) Jump(fibers[thread].jump);
  fibers[thread].exists = true;
  Start();
}

unsigned CountIn(State state, unsigned first, unsigned count) {
  unsigned found = 0;
  for (unsigned i = first; i < first + count; ++i) found += fibers[i].state == state;
  return found;
}

// Ends each shuffle that has all the lanes of its mask, and returns those lanes.
unsigned Shuffle(Fiber* warp) {
  unsigned ready = 0;
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const unsigned mask = warp[lane].mask;
    if (warp[lane].state != State::kAtShuffle || ready >> lane & 1) continue;
    unsigned present = 0;
    for (unsigned i = 0; i < kWarpSize; ++i) {
      present |= unsigned{warp[i].state == State::kAtShuffle && warp[i].mask == mask} << i;
    }
    if (present == mask) ready |= mask;
  }
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    if (!(ready >> lane & 1)) continue;
    const unsigned wanted = lane + warp[lane].distance, source = wanted < kWarpSize ? wanted : lane;
    if (!(warp[lane].mask >> source & 1)) Fail("a shuffle reads a lane outside its mask");
    warp[lane].received = warp[source].offered;
  }
  return ready;
}

void RunWarp(unsigned first, bool backwards) {
  for (unsigned ready = ~0u; ready; ready = Shuffle(fibers + first)) {
    for (unsigned i = 0; i < kWarpSize; ++i) {
      const unsigned lane = backwards ? kWarpSize - 1 - i : i;
      if (ready >> lane & 1) Resume(first + lane);
    }
  }
  if (CountIn(State::kAtShuffle, first, kWarpSize)) Fail("only a part of a mask came to a shuffle");
}

}  // namespace

void RunBlock(unsigned threads, bool backwards, const std::function<void()>& thread) {
  if (threads % kWarpSize != 0 || threads > kMaxThreads) Fail("the block is not of whole warps");
  body = &thread;
  for (;;) {
    for (unsigned i = 0; i < threads; i += kWarpSize) {
      RunWarp(backwards ? threads - kWarpSize - i : i, backwards);
    }
    const unsigned waiting = CountIn(State::kAtBarrier, 0, threads);
    if (waiting == 0) return;
    if (waiting != threads) Fail("only a part of a block came to a barrier");
  }
}

void __syncthreads() { Yield(State::kAtBarrier); }

unsigned long long __shfl_up_sync(unsigned mask, unsigned long long value, unsigned distance) {
  Fiber& self = fibers[threadIdx.x];
  self.mask = mask;
  self.offered = value;
  self.distance = -distance;
  Yield(State::kAtShuffle);
  return self.received;
}

double __shfl_down_sync(unsigned mask, double value, unsigned distance) {
  unsigned long long bits;
  std::memcpy(&bits, &value, sizeof(bits));
  bits = __shfl_up_sync(mask, bits, -distance);
  std::memcpy(&value, &bits, sizeof(bits));
  return value;
}

double __shfl_xor_sync(unsigned mask, double value, unsigned lanes) {
  return __shfl_down_sync(mask, value, (threadIdx.x ^ lanes) - threadIdx.x);
}
