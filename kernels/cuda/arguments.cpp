// The host's half of the CUDA ops: checks a call's shapes and types, and builds the struct that its kernels take.
#include <cstring>
#include <map>
#include <type_traits>

#include "ops.h"

namespace ad {
namespace {

// `Launch` in launch.py mirrors this.
struct Launch {
  i64 blocks, threads, size;
  unsigned char op[512];
};

template <class Op>
void describe(Args args, Launch& launch) {
  static_assert(std::is_trivially_copyable_v<Op> && sizeof(Op) <= sizeof launch.op);
  const Op op(args);
  launch.blocks = op.requests();
  launch.threads = kThreads;
  launch.size = sizeof op;
  std::memcpy(launch.op, &op, sizeof op);
}

thread_local std::string last_error;

}  // namespace
}  // namespace ad

#define AD_EXPORT extern "C" __attribute__((visibility("default")))
#define AD_NAME_OP(name, Op) {#name, ad::describe<ad::Op>},

// Returns null, or what is wrong with the arguments. It reads no tensor's data.
AD_EXPORT const char* ad_describe(const char* name, const ad::Arg* args, void* launch) {
  static const std::map<std::string, void (*)(ad::Args, ad::Launch&)> ops = {AD_EACH_OP(AD_NAME_OP)};
  try {
    ops.at(name)(ad::Args(args), *static_cast<ad::Launch*>(launch));
    return nullptr;
  } catch (const std::exception& error) {
    ad::last_error = error.what();
    return ad::last_error.c_str();
  }
}

AD_EXPORT const char* ad_explain(int fault) { return ad::explain(static_cast<ad::Fault>(fault)); }
