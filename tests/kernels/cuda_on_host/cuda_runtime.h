// Just enough of CUDA to run the real sources on the host. A block's threads are fibers, which take turns between
// barriers: in rising or in falling order, so that a missing barrier shows in one of them.
#pragma once

#include <ucontext.h>

#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};
using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorDivergentBarrier };

extern "C" {
bool falling_order = false;
}

inline dim3 threadIdx, blockIdx;

namespace host {

struct Fiber {
  ucontext_t context;
  bool done;
  char stack[1 << 15];
};
inline std::vector<Fiber> fibers;
inline ucontext_t scheduler;
inline std::function<void()> body;

inline void run_fiber() {
  body();
  fibers[threadIdx.x].done = true;
}

inline cudaError_t run_block(unsigned threads) {
  fibers.resize(threads);
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.done = false;
    fiber.context.uc_stack = {.ss_sp = fiber.stack, .ss_flags = 0, .ss_size = sizeof fiber.stack};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, run_fiber, 0);
  }
  for (;;) {
    unsigned done = 0;
    for (unsigned turn = 0; turn < threads; ++turn) {
      threadIdx = falling_order ? threads - 1 - turn : turn;
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
      done += fibers[threadIdx.x].done;
    }
    if (done) return done == threads ? cudaSuccess : cudaErrorDivergentBarrier;
  }
}

}  // namespace host

inline void __syncthreads() { swapcontext(&host::fibers[threadIdx.x].context, &host::scheduler); }

inline void atomicMax(int* at, int value) { *at = value > *at ? value : *at; }

inline const char* cudaGetErrorString(cudaError_t) { return "some threads left while others waited at a barrier"; }

template <class A, class B>
cudaError_t cudaLaunchKernel(void (*kernel)(A, B), dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t) {
  host::body = [&] { kernel(*static_cast<A*>(arguments[0]), *static_cast<B*>(arguments[1])); };
  for (blockIdx = 0; blockIdx.x < grid.x; ++blockIdx.x)
    if (const cudaError_t error = host::run_block(block.x)) return error;
  return cudaSuccess;
}
