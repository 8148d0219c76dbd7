// The kernels' threads. Which thread takes a task never changes the task's result.
#pragma once

#include <mutex>

#include "../common/tensor.h"

// The least work that is worth sharing between threads. `make sanitize` sets it to 0.
#ifndef AD_MIN_SHARED_WORK
#define AD_MIN_SHARED_WORK (1 << 15)
#endif

namespace ad {

// Holds the pool for one caller, at a thread count, with default rounding and denormal handling.
class PoolLease {
 public:
  explicit PoolLease(i64 threads);
  ~PoolLease();

 private:
  std::lock_guard<std::mutex> lock_;
  uint64_t callers_float_mode_;
};

void run_tasks(i64 count, void (*task)(const void* context, i64 index), const void* context);

// Runs body(0..count-1). Each thread walks a contiguous share, so that it streams memory, and then
// helps with the others'. `work`, in rough multiply-adds, keeps small jobs on the calling thread.
template <class Body>
void parallel_for(i64 count, i64 work, const Body& body) {
  if (count < 2 || work < AD_MIN_SHARED_WORK) {
    for (i64 i = 0; i < count; ++i) body(i);
    return;
  }
  run_tasks(count, [](const void* context, i64 i) { (*static_cast<const Body*>(context))(i); }, &body);
}

}  // namespace ad
