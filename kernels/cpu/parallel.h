// Running work on the caller's pool. How work divides never depends on the number of threads.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "cpu/cpu.h"

namespace ortgdn::cpu {

// Runs task(i) for each i below count with denormals flushed, and rethrows a task's exception.
void ParallelFor(const Pool& pool, int64_t count, const std::function<void(int64_t)>& task);

// Sequential work that can pause and go on on another thread.
class Job {
 public:
  virtual ~Job() = default;
  // Returns whether work remains.
  virtual bool RunSlice() = 0;
};

using StartJob = std::function<std::unique_ptr<Job>(int64_t)>;

// Runs start(i) for each i below count, and the jobs that it returns in turns. Sixteen equal jobs
// then keep, say, twelve threads busy to the end.
void RunInTurns(const Pool& pool, int64_t count, const StartJob& start);

}  // namespace ortgdn::cpu
