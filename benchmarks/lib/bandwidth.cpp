// Prints how many bytes a second THREADS threads can read from memory: bandwidth BYTES THREADS.
// It gives the hardware every chance: huge pages, and the best of four ways of reading.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

typedef uint64_t Quarter __attribute__((vector_size(16)));
struct Line {
  Quarter quarter[4];
};
volatile uint64_t sink;

template <int Streams, bool Prefetch>
void read_lines(const Line* lines, size_t count) {
  Quarter seen[4] = {};
  const size_t length = count / Streams;
  for (size_t i = 0; i < length; ++i)
    for (int s = 0; s < Streams; ++s) {
      const Line* line = lines + s * length + i;
      if (Prefetch) __builtin_prefetch(line + 32);
      for (int q = 0; q < 4; ++q) seen[q] ^= line->quarter[q];
    }
  for (Quarter quarter : seen) sink = quarter[0] ^ quarter[1];
}

int main(int, char** argv) {
  const size_t bytes = std::strtoull(argv[1], nullptr, 10), threads = std::strtoull(argv[2], nullptr, 10);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, bytes);
  const size_t share = bytes / sizeof(Line) / threads;
  double best = 0;
  for (auto reader : {read_lines<1, false>, read_lines<4, false>, read_lines<2, true>, read_lines<4, true>}) {
    std::vector<double> rates;
    for (int repeat = 0; repeat < 5; ++repeat) {
      const auto start = std::chrono::steady_clock::now();
      std::vector<std::thread> workers;
      for (size_t t = 0; t < threads; ++t)
        workers.emplace_back(reader, static_cast<const Line*>(memory) + t * share, share);
      for (std::thread& worker : workers) worker.join();
      rates.push_back(bytes / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::sort(rates.begin(), rates.end());
    best = std::max(best, rates[rates.size() / 2]);
  }
  std::printf("%f\n", best);
}
