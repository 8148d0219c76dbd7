// Replaces __builtin_cpu_supports in the wheel's build. In Zig's runtime that is a stub which finds no feature, so
// every processor would get the portable kernels.
#if defined(__x86_64__) && !defined(__builtin_cpu_supports)
#include <cpuid.h>

namespace ad::cpuid {

enum Register { kEax, kEbx, kEcx, kEdx };

// The bits of XCR0 that say that the operating system saves these registers.
constexpr unsigned kYmm = 0x06, kZmm = 0xe6;

struct Feature {
  const char* name;
  unsigned leaf, subleaf;
  Register in;
  unsigned bit, saved;
};

constexpr Feature kFeatures[] = {
    {"fma", 1, 0, kEcx, bit_FMA, kYmm},
    {"avx2", 7, 0, kEbx, bit_AVX2, kYmm},
    {"avx512f", 7, 0, kEbx, bit_AVX512F, kZmm},
    {"avx512bw", 7, 0, kEbx, bit_AVX512BW, kZmm},
    {"avx512vnni", 7, 0, kEcx, bit_AVX512VNNI, kZmm},
    {"avx512bf16", 7, 1, kEax, bit_AVX512BF16, kZmm},
};

consteval Feature named(const char* name) {
  for (const Feature& feature : kFeatures)
    if (__builtin_strcmp(feature.name, name) == 0) return feature;
  throw "add this feature to kFeatures";
}

// A leaf that the processor lacks, or a subleaf of leaf 7, reads as zero.
inline unsigned read(unsigned leaf, unsigned subleaf, Register in) {
  unsigned values[4] = {};
  __get_cpuid_count(leaf, subleaf, &values[kEax], &values[kEbx], &values[kEcx], &values[kEdx]);
  return values[in];
}

inline bool has(const Feature& feature) {
  if (!(read(1, 0, kEcx) & bit_OSXSAVE)) return false;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return (saved & feature.saved) == feature.saved && read(feature.leaf, feature.subleaf, feature.in) & feature.bit;
}

}  // namespace ad::cpuid

#define __builtin_cpu_supports(name) ad::cpuid::has(ad::cpuid::named(name))
#endif
