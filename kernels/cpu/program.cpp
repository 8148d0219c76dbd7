#include "program.h"

#include <chrono>
#include <map>

#include "pool.h"

#if defined(__x86_64__)
#include "x86_features.h"
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ad {

static std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> by_name;
  return by_name;
}

static thread_local std::string last_error;

bool register_kernel(const char* name, Kernel kernel) { return kernels().emplace(name, kernel).second; }

}  // namespace ad

ad::Kernel ad_kernel(const char* name) {
  const auto found = ad::kernels().find(name);
  return found == ad::kernels().end() ? nullptr : found->second;
}

ad::i64 ad_run(ad::Call* calls, ad::i64 count, ad::i64 threads, const ad::i64* stop) {
  using Clock = std::chrono::steady_clock;
  ad::i64 index = 0;
  try {
    const ad::PoolLease lease(threads);
    for (auto start = Clock::now(); index < count; ++index) {
      ad::require(!stop || !__atomic_load_n(stop, __ATOMIC_RELAXED), "interrupted");
      if (calls[index].guard && !calls[index].guard->rows()) {
        index += calls[index].skipped - 1;
        continue;
      }
      calls[index].kernel(ad::Args(calls[index].args));
      const auto end = Clock::now();
      calls[index].seconds += std::chrono::duration<double>(end - start).count();
      start = end;
    }
    return -1;
  } catch (const std::bad_alloc&) {
    ad::last_error = "out of memory";
  } catch (const std::exception& error) {
    ad::last_error = error.what();
  }
  return index;
}

const char* ad_error() { return ad::last_error.c_str(); }

void ad_release(ad::Buffer* buffer) { buffer->release(); }

#if defined(__aarch64__) && defined(__linux__)
static bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(__APPLE__)
static bool has_dot_product() { return true; }
#elif defined(__aarch64__)
static bool has_dot_product() { return false; }
#endif

const char* ad_supported_isas() {
#if defined(__x86_64__)
  const ad::X86Features has = ad::x86_features();
  if (!has.avx2 || !has.fma) return "portable";
  if (!has.avx512f || !has.avx512bw) return "avx2 portable";
  if (!has.avx512vnni) return "avx512 avx2 portable";
  if (!has.avx512bf16) return "avx512_vnni avx512 avx2 portable";
  return "avx512_bf16 avx512_vnni avx512 avx2 portable";
#elif defined(__aarch64__)
  return has_dot_product() ? "neon_dotprod neon portable" : "neon portable";
#else
  return "portable";
#endif
}
