// How `native.HostFunction` calls a kernel: with its arguments side by side, and without the pool of threads.
#include <vector>

#include "../cpu/program.h"

// Each cell is a tensor. One without dimensions stands for the number in its `data`, or with 0 there for no tensor.
// Returns null, or why the call failed.
AD_EXPORT const char* ad_call(ad::Kernel kernel, ad::Tensor* cells, ad::i64 count) {
  static thread_local std::string error;
  try {
    std::vector<ad::Arg> args(count);
    for (ad::i64 at = 0; at < count; ++at)
      args[at].tensor = cells[at].ndim ? &cells[at] : static_cast<ad::Tensor*>(cells[at].data);
    kernel(ad::Args(args.data()));
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (const std::exception& failure) {
    return (error = failure.what()).c_str();
  }
}
