#include "cpu/parallel.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <mutex>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ortgdn::cpu {
namespace {

// The floating-point control register, and its value for rounding to nearest with no traps and no
// denormals. A decaying state passes through denormals, which many processors handle very slowly.
#if defined(__x86_64__)
constexpr uint64_t kKernelMode = 0x9fc0;
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kKernelMode = 1 << 24;
uint64_t FloatMode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
constexpr uint64_t kKernelMode = 0;
uint64_t FloatMode() { return 0; }
void SetFloatMode(uint64_t) {}
#endif

struct Loop {
  const std::function<void(int64_t)>& task;
  std::once_flag failed;
  std::exception_ptr error;

  static void Run(void* data, size_t i) {
    Loop& loop = *static_cast<Loop*>(data);
    const uint64_t callers_mode = FloatMode();
    SetFloatMode(kKernelMode);
    try {
      loop.task(static_cast<int64_t>(i));
    } catch (...) {
      std::call_once(loop.failed, [&] { loop.error = std::current_exception(); });
    }
    SetFloatMode(callers_mode);
  }
};

// A paused job holds its state in memory, so new ones start only while few are waiting.
constexpr size_t kMostWaiting = 16;
constexpr int64_t kMostWorkers = 256;

}  // namespace

void ParallelFor(const Pool& pool, int64_t count, const std::function<void(int64_t)>& task) {
  Loop loop{task, {}, {}};
  if (count == 1) Loop::Run(&loop, 0);
  if (count > 1) pool.ParallelFor(count, Loop::Run, &loop);
  if (loop.error) std::rethrow_exception(loop.error);
}

void RunInTurns(const Pool& pool, int64_t count, const StartJob& start) {
  std::mutex mutex;
  std::deque<std::unique_ptr<Job>> waiting;
  int64_t started = 0;
  // Puts back an unfinished job, if any, and returns the next one to run.
  const auto exchange = [&](std::unique_ptr<Job> job) {
    std::unique_lock lock(mutex);
    if (job) waiting.push_back(std::move(job));
    if (started < count && waiting.size() < kMostWaiting) {
      const int64_t index = started++;
      lock.unlock();
      return start(index);
    }
    if (!waiting.empty()) {
      job = std::move(waiting.front());
      waiting.pop_front();
    }
    return job;
  };
  ParallelFor(pool, std::min(count, kMostWorkers), [&](int64_t) {
    std::unique_ptr<Job> job;
    while ((job = exchange(std::move(job)))) {
      if (!job->RunSlice()) job.reset();
    }
  });
}

}  // namespace ortgdn::cpu
