// The kernels of the ops in ../common, with one block of threads per request. Each takes its op by value, as
// arguments.cpp has built it on the host, and a status that starts as zero and becomes the fault in malformed data.
#include "ops.h"

namespace ad {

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
__device__ void check_request(const Op& op, int* status) {
  ThreadBlock block;
  if (const Fault fault = op.check(block, blockIdx.x); fault != Fault::none) atomicMax(status, static_cast<int>(fault));
}

template <class Op>
__device__ void run_request(const Op& op, const int* status) {
  ThreadBlock block;
  if (*status == 0) op.run(block, blockIdx.x);
}

}  // namespace ad

#define AD_DEFINE_KERNELS(name, Op)                                                                  \
  extern "C" __global__ void check_##name(ad::Op op, int* status) { ad::check_request(op, status); } \
  extern "C" __global__ void run_##name(ad::Op op, int* status) { ad::run_request(op, status); }

AD_EACH_OP(AD_DEFINE_KERNELS)
