// The library's C interface: look kernels up by name, and replay a list of calls to them.
#pragma once

#include "../common/tensor.h"

#define AD_EXPORT extern "C" __attribute__((visibility("default")))

namespace ad {

struct Call {
  Kernel kernel;
  const Arg* args;
  double seconds;                 // Total time spent in this call, for profiles and plans.
  const Tensor* guard = nullptr;  // If this has no rows, `skipped` calls from this one on are left out.
  i64 skipped = 0;
};

}  // namespace ad

AD_EXPORT ad::Kernel ad_kernel(const char* name);
// Returns -1, or the index of the call that failed, with the reason in ad_error(). Another thread may set `stop`,
// which fails the next call.
AD_EXPORT ad::i64 ad_run(ad::Call* calls, ad::i64 count, ad::i64 threads, const ad::i64* stop);
AD_EXPORT const char* ad_error();
AD_EXPORT void ad_release(ad::Buffer* buffer);
// The instruction sets that this processor can run, fastest first.
AD_EXPORT const char* ad_supported_isas();
