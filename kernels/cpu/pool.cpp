#include "pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <thread>

namespace ad {
namespace {

constexpr i64 kMaxThreads = 256;
constexpr auto kSpinBeforeSleep = std::chrono::milliseconds(2);  // Longer than the host's work between steps.

#if defined(__x86_64__)
constexpr uint64_t kDefaultFloatMode = 0x1f80;
uint64_t swap_float_mode(uint64_t mode) {
  const uint64_t old = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode));
  return old;
}
void relax() { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kDefaultFloatMode = 0;
uint64_t swap_float_mode(uint64_t mode) {
  uint64_t old;
  asm volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode));
  return old;
}
void relax() { asm volatile("yield"); }
#else
constexpr uint64_t kDefaultFloatMode = 0;
uint64_t swap_float_mode(uint64_t mode) { return mode; }
void relax() {}
#endif

// Spins briefly, then gives way in case there are more threads than cores.
template <class Done>
bool spin_until(Done done) {
  for (int i = 0; i < 512; ++i) {
    if (done()) return true;
    relax();
  }
  std::this_thread::yield();
  return done();
}

// The caller never waits for a worker that has not joined the job, so a descheduled worker stalls nothing.
class Pool {
 public:
  std::mutex in_use;

  void set_threads(i64 count) {
    count = std::clamp<i64>(count, 1, kMaxThreads);
    for (; started_ < count; ++started_) std::thread(&Pool::serve, this, started_).detach();
    threads_ = count;
  }

  void run(i64 count, void (*task)(const void*, i64), const void* context) {
    task_ = task;
    context_ = context;
    const i64 threads = threads_;
    for (i64 i = 0; i < threads; ++i) {
      shares_[i].next.store(count * i / threads, std::memory_order_relaxed);
      shares_[i].end = count * (i + 1) / threads;
    }
    ++epoch_;
    if (threads > 1 && sleepers_ > 0) {
      std::lock_guard lock(sleep_mutex_);
      wake_.notify_all();
    }
    work(0);
    ++epoch_;
    while (!spin_until([&] { return joined_ == 0; })) {
    }
    if (out_of_memory_.exchange(false)) throw std::bad_alloc();
  }

 private:
  struct alignas(64) Share {
    std::atomic<i64> next;
    i64 end;
  };

  void work(i64 self) {
    const i64 threads = threads_;
    try {
      for (i64 offset = 0; offset < threads; ++offset) {
        Share& share = shares_[(self + offset) % threads];
        for (i64 i; (i = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) task_(context_, i);
      }
    } catch (const std::bad_alloc&) {  // Tasks run on validated arguments, so nothing else is thrown.
      out_of_memory_ = true;
    }
  }

  void serve(i64 self) {
    swap_float_mode(kDefaultFloatMode);
    uint64_t finished = 0, epoch = 0;
    const auto has_job = [&] { return (epoch = epoch_) % 2 == 1 && epoch != finished && self < threads_; };
    for (;;) {
      const auto idle_since = std::chrono::steady_clock::now();
      while (!spin_until(has_job)) {
        if (std::chrono::steady_clock::now() - idle_since < kSpinBeforeSleep) continue;
        // Any new job ends the sleep, even one that is over by then: the next is about to follow.
        std::unique_lock lock(sleep_mutex_);
        ++sleepers_;
        wake_.wait(lock, [&] { return self < threads_ && (epoch_ != epoch || has_job()); });
        --sleepers_;
        epoch = epoch_;
        break;
      }
      ++joined_;
      if (epoch % 2 == 1 && epoch_ == epoch && self < threads_) work(self);
      --joined_;
      finished = epoch;
    }
  }

  Share shares_[kMaxThreads];
  alignas(64) std::atomic<uint64_t> epoch_{0};  // Odd while a job is open.
  void (*task_)(const void*, i64) = nullptr;
  const void* context_ = nullptr;
  std::atomic<i64> threads_{1};
  alignas(64) std::atomic<i64> joined_{0};
  alignas(64) std::atomic<i64> sleepers_{0};
  std::atomic<bool> out_of_memory_{false};
  i64 started_ = 1;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

// Never destroyed: detached workers may outlive static destructors. A forked child starts its own.
Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);

}  // namespace

PoolLease::PoolLease(i64 threads) : lock_(pool->in_use) {
  pool->set_threads(threads);
  callers_float_mode_ = swap_float_mode(kDefaultFloatMode);
}

PoolLease::~PoolLease() { swap_float_mode(callers_float_mode_); }

void run_tasks(i64 count, void (*task)(const void*, i64), const void* context) { pool->run(count, task, context); }

}  // namespace ad
