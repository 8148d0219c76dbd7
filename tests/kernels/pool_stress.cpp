// Stresses the thread pool: several callers, changing thread counts, sleeping workers and tasks that fail.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "pool.h"

using namespace ad;
using namespace std::chrono_literals;

constexpr int kCallers = 3;
constexpr int kRounds = 200;
constexpr i64 kMostThreads = 6;
constexpr i64 kLargeWork = i64{1} << 40;

static void expect(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", message);
  std::_Exit(1);
}

// The results are plain memory that is freed at once: a worker that outstays its job is a race and a use after free.
static void run_each_task_once(i64 count, i64 threads) {
  std::vector<int> runs(count);
  std::vector<std::thread::id> runners(count);
  parallel_for(count, kLargeWork, [&](i64 index) {
    if (index % 16 == 0) std::this_thread::yield();
    ++runs[index];
    runners[index] = std::this_thread::get_id();
  });
  expect(std::count(runs.begin(), runs.end(), 1) == count, "a task did not run exactly once");
  expect(std::ssize(std::set(runners.begin(), runners.end())) <= threads, "too many threads took part");
}

// Every task waits for all the others, so this ends only if each worker joins.
static void meet_every_thread(i64 threads) {
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  std::atomic<i64> arrived{0};
  parallel_for(threads, kLargeWork, [&](i64) {
    arrived.fetch_add(1, std::memory_order_relaxed);
    while (arrived.load(std::memory_order_relaxed) < threads) {
      expect(std::chrono::steady_clock::now() < deadline, "a worker never woke");
      std::this_thread::yield();
    }
  });
}

static void fail_one_task(i64 count, i64 failing) {
  try {
    parallel_for(count, kLargeWork, [&](i64 index) {
      if (index == failing) throw std::bad_alloc();
      std::this_thread::yield();
    });
  } catch (const std::bad_alloc&) {
    return;
  }
  expect(false, "a task's failure did not reach the caller");
}

static void call_repeatedly(int seed) {
  std::mt19937 random(seed);
  for (int round = 0; round < kRounds; ++round) {
    const i64 threads = 1 + random() % kMostThreads;
    const PoolLease lease(threads);
    // Workers go to sleep after 2 ms without a job. These pauses end before, around and after that moment.
    if (round % 2) std::this_thread::sleep_for(1us * (random() % 6000));
    if (round % 4 < 2) meet_every_thread(threads);
    if (round % 8 == 3) fail_one_task(16, random() % 16);
    for (int job = 0; job < 4; ++job) run_each_task_once(random() % 100, threads);
  }
}

int main() {
  std::vector<std::jthread> callers;
  for (int seed = 0; seed < kCallers; ++seed) callers.emplace_back(call_repeatedly, seed);
}
