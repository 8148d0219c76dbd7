// The ops of ../common, with one block of threads per request. A call only queues two launches on the caller's
// stream: it allocates nothing and waits for nothing, so a CUDA graph can capture it.
#include <cuda_runtime.h>

#include <map>

#include "../common/build_tree.h"
#include "../common/commit_path.h"
#include "../common/verify_tree.h"

namespace ad {
namespace {

constexpr int kThreads = 256;

struct ThreadBlock {
  __device__ i64 thread() const { return threadIdx.x; }
  __device__ i64 size() const { return kThreads; }
  __device__ void sync() const { __syncthreads(); }

  // Every thread gets the total.
  __device__ i64 sum(i64 value) const {
    __shared__ i64 partial[kThreads];
    partial[threadIdx.x] = value;
    for (unsigned width = kThreads / 2; width > 0; width /= 2) {
      __syncthreads();
      if (threadIdx.x < width) partial[threadIdx.x] += partial[threadIdx.x + width];
    }
    __syncthreads();
    const i64 total = partial[0];
    __syncthreads();
    return total;
  }

  __device__ int16_t* scratch() const {
    __shared__ int16_t memory[kMaxNodes];
    return memory;
  }
};

template <class Op>
__global__ void check_requests(Op op, int* status) {
  ThreadBlock block;
  if (const Fault fault = op.check(block, blockIdx.x); fault != Fault::none) atomicMax(status, static_cast<int>(fault));
}

template <class Op>
__global__ void run_requests(Op op, int* status) {
  ThreadBlock block;
  if (*status == 0) op.run(block, blockIdx.x);
}

template <class Op>
void launch(Args args, int* status, cudaStream_t stream) {
  Op op(args);
  if (op.requests() == 0) return;
  void* parameters[] = {&op, &status};
  for (const auto stage : {check_requests<Op>, run_requests<Op>}) {
    const cudaError_t error = cudaLaunchKernel(stage, dim3(op.requests()), dim3(kThreads), parameters, 0, stream);
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
  }
}

thread_local std::string last_error;

}  // namespace
}  // namespace ad

// `status` points to a zero on the device, which becomes the fault if the data is malformed. Returns 0, or 1 for bad
// arguments and 2 for a failed launch, with the reason in ad_error().
extern "C" int ad_launch(const char* name, const ad::Arg* args, int* status, cudaStream_t stream) {
  using namespace ad;
  static const std::map<std::string, void (*)(Args, int*, cudaStream_t)> ops = {
      {"build_tree", launch<BuildTree>},
      {"verify_tree_greedy", launch<VerifyGreedy>},
      {"tree_speculative_sampling_target_only", launch<SampleTargetOnly>},
      {"commit_path", launch<CommitPath>},
  };
  try {
    ops.at(name)(Args(args), status, stream);
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    return dynamic_cast<const std::invalid_argument*>(&error) ? 1 : 2;
  }
}

extern "C" const char* ad_error() { return ad::last_error.c_str(); }

extern "C" const char* ad_explain(int fault) { return ad::explain(static_cast<ad::Fault>(fault)); }
