// The thread pool, made to spread every job over several threads. It replaces `pool.cpp` in the sanitizers' builds:
// left alone, the caller would finish the case table's small jobs before a worker had joined.
#define run_tasks run_tasks_unhindered
#include "pool.cpp"
#undef run_tasks

#include <cstdio>

namespace ad {
namespace {

struct SharedJobs {
  i64 count = 0;
  ~SharedJobs() { std::fprintf(stderr, "shared jobs: %ld\n", count); }
} shared_jobs;

}  // namespace

// No task starts until another thread has taken the next. The counter is relaxed, so TSan sees no order in that.
void run_tasks(i64 count, void (*task)(const void*, i64), const void* context) {
  std::atomic<i64> taken{0};
  const auto interleaved = [&](i64 index) {
    const i64 wanted = std::min(taken.fetch_add(1, std::memory_order_relaxed) + 2, count);
    while (taken.load(std::memory_order_relaxed) < wanted) std::this_thread::yield();
    task(context, index);
  };
  using Body = decltype(interleaved);
  run_tasks_unhindered(count, [](const void* body, i64 index) { (*static_cast<Body*>(body))(index); }, &interleaved);
  ++shared_jobs.count;
}

}  // namespace ad
