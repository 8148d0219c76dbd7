// What an x86 processor and its operating system can run. __builtin_cpu_supports would not do: in the runtime of Zig,
// which builds the wheel, it finds no feature.
#pragma once

#include <cpuid.h>

namespace ad {

struct X86Features {
  bool fma, avx2, avx512f, avx512bw, avx512vnni, avx512bf16;
};

struct CpuidLeaf {
  unsigned eax, ebx, ecx, edx;
};

// A leaf that the processor lacks, or a subleaf of leaf 7, reads as zero.
inline CpuidLeaf cpuid_leaf(unsigned leaf, unsigned subleaf) {
  CpuidLeaf read = {};
  __get_cpuid_count(leaf, subleaf, &read.eax, &read.ebx, &read.ecx, &read.edx);
  return read;
}

inline X86Features x86_features() {
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6;  // The bits of XCR0 that say that the system saves these registers.
  const CpuidLeaf basic = cpuid_leaf(1, 0), extended = cpuid_leaf(7, 0), later = cpuid_leaf(7, 1);
  unsigned saved = 0;
  if (basic.ecx & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const bool has_ymm = (saved & kYmm) == kYmm, has_zmm = (saved & kZmm) == kZmm;
  X86Features has;
  has.fma = has_ymm && (basic.ecx & bit_FMA);
  has.avx2 = has_ymm && (extended.ebx & bit_AVX2);
  has.avx512f = has_zmm && (extended.ebx & bit_AVX512F);
  has.avx512bw = has_zmm && (extended.ebx & bit_AVX512BW);
  has.avx512vnni = has_zmm && (extended.ecx & bit_AVX512VNNI);
  has.avx512bf16 = has_zmm && (later.eax & bit_AVX512BF16);
  return has;
}

}  // namespace ad
