// Shares a loop's items between the calling thread and helpers from its pool.
#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fusedopt::cpu {
namespace {

// Denormals are slow, and decaying moments end up there. TensorFlow flushes them too, but on some
// threads only: the result must not depend on which thread ran a chunk.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(Get()) { Set(saved_ | kFlush); }
  ~FlushDenormals() { Set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // MXCSR.FTZ and MXCSR.DAZ
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR.FZ
  static uint64_t Get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Get() { return 0; }
  static void Set(uint64_t) {}
#endif
  uint64_t saved_;
};

// Shared with helpers that may start after the caller has returned. They find no task left, and so
// never touch `task_`.
class Job {
 public:
  Job(int64_t count, const std::function<void(int64_t)>& task) : count_(count), task_(task) {}

  void Work() {
    const FlushDenormals flush;
    int64_t finished = 0;
    for (int64_t i; (i = next_.fetch_add(1, std::memory_order_relaxed)) < count_; ++finished) {
      task_(i);
    }
    if (finished > 0 && finished_.fetch_add(finished) + finished == count_) {
      const std::lock_guard<std::mutex> lock(mutex_);
      all_finished_.notify_one();
    }
  }

  void Wait() {
    // The last chunks end sooner than a sleeping thread wakes.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    while (std::chrono::steady_clock::now() < deadline) {
      if (finished_ == count_) return;
    }
    std::unique_lock<std::mutex> lock(mutex_);
    all_finished_.wait(lock, [this] { return finished_ == count_; });
  }

 private:
  const int64_t count_;
  const std::function<void(int64_t)>& task_;
  std::atomic<int64_t> next_{0}, finished_{0};
  std::mutex mutex_;
  std::condition_variable all_finished_;
};

void Help(void* argument) {
  const std::unique_ptr<std::shared_ptr<Job>> job(static_cast<std::shared_ptr<Job>*>(argument));
  (*job)->Work();
}

}  // namespace

void ParallelFor(const FoThreads* threads, int64_t helpers, int64_t count,
                 const std::function<void(int64_t)>& task) {
  const auto job = std::make_shared<Job>(count, task);
  helpers = threads ? std::min({helpers, count - 1, int64_t{threads->count} - 1}) : 0;
  for (int64_t i = 0; i < helpers; ++i) {
    threads->schedule(threads->pool, Help, new std::shared_ptr<Job>(job));
  }
  job->Work();
  job->Wait();
}

}  // namespace fusedopt::cpu
