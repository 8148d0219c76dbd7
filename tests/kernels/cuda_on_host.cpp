// Just enough of CUDA's driver to run the real kernels on the host. A block's threads are fibers, which take turns
// between barriers: in rising or in falling order, so that a missing barrier shows in one of them.
#include <cuda.h>
#include <ucontext.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#define __global__
#define __device__
#define __shared__ static

extern "C" {
bool falling_order = false;
}

static struct {
  unsigned x;
} threadIdx, blockIdx;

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

// Fails if some threads leave while others wait at a barrier.
inline CUresult run_block(unsigned threads) {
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
      threadIdx.x = falling_order ? threads - 1 - turn : turn;
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
      done += fibers[threadIdx.x].done;
    }
    if (done) return done == threads ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
  }
}

}  // namespace host

inline void __syncthreads() { swapcontext(&host::fibers[threadIdx.x].context, &host::scheduler); }

inline void atomicMax(int* at, int value) { *at = value > *at ? value : *at; }

#include "../../kernels/cuda/acceptance.cu"

using Kernel = void (*)(void**);

template <class Op, void (*kernel)(Op, int*)>
void call(void** parameters) {
  kernel(*static_cast<Op*>(parameters[0]), *static_cast<int**>(parameters[1]));
}

#define NAME_KERNELS(name, Op) {"check_" #name, call<ad::Op, check_##name>}, {"run_" #name, call<ad::Op, run_##name>},
static std::map<std::string, Kernel> kernels = {AD_EACH_OP(NAME_KERNELS)};

CUresult cuDriverGetVersion(int* version) {
  *version = 12080;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult status, const char** reason) {
  *reason = status == CUDA_ERROR_NOT_FOUND ? "named symbol not found" : "threads diverged at a barrier";
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = reinterpret_cast<CUmodule>(&kernels);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  auto& named = *reinterpret_cast<decltype(kernels)*>(module);
  if (!named.contains(name)) return CUDA_ERROR_NOT_FOUND;
  *function = reinterpret_cast<CUfunction>(&named[name]);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                        unsigned, CUstream, void** parameters, void**) {
  host::body = [&] { (*reinterpret_cast<Kernel*>(function))(parameters); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    if (const CUresult status = host::run_block(threads)) return status;
  return CUDA_SUCCESS;
}
