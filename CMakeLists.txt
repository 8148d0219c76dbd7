# One library per instruction set, from the same sources; `kernels/native.py` picks one at run time.
# They include neither torch's headers nor Python's, so one build serves every version of both.
cmake_minimum_required(VERSION 3.18)
project(autodeploy LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS kernels/cpu/*.cpp)
list(FILTER sources EXCLUDE REGEX "/gemm_[a-z]+\\.cpp$")

# Compiles `files` with the given flags, as the objects `name`.
function(add_objects name files)
  add_library(${name} OBJECT ${files})
  target_compile_features(${name} PRIVATE cxx_std_20)
  # The compiler must not fuse multiplies and adds by itself: it would do so differently in each tile shape.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN})
  set_target_properties(${name} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

function(link_kernels isa)
  add_library(${isa} MODULE)
  target_link_libraries(${isa} PRIVATE Threads::Threads ${ARGN})
  set_target_properties(${isa} PROPERTIES PREFIX libautodeploy_ SUFFIX .so)
  install(TARGETS ${isa} LIBRARY DESTINATION autodeploy/kernels/lib)
endfunction()

# The GEMMs are objects of their own, since an extension of an instruction set changes only one of them.
function(add_kernels isa)
  add_objects(${isa}_common "${sources}" ${ARGN})
  # Parsing these takes longer than compiling most of the sources does.
  target_precompile_headers(${isa}_common PRIVATE
    <algorithm> <cmath> <mutex> <numeric> <span> <stdexcept> <string> <vector>)
  if(isa MATCHES "^avx")
    target_precompile_headers(${isa}_common PRIVATE <immintrin.h>)
  endif()
  add_objects(${isa}_float kernels/cpu/gemm_float.cpp ${ARGN})
  add_objects(${isa}_quantized kernels/cpu/gemm_quantized.cpp ${ARGN})
  link_kernels(${isa} ${isa}_common ${isa}_float ${isa}_quantized)
endfunction()

# The host's half of the CUDA ops, which needs no toolkit. Their kernels are compiled at first use.
add_objects(cuda_arguments kernels/cuda/arguments.cpp)
link_kernels(cuda cuda_arguments)

add_kernels(portable)
# Unrolled, its byte products would take longer to compile than all the other instruction sets together.
target_compile_options(portable_quantized PRIVATE -DAD_UNROLL= -O2)
# The engine's work between steps gains nothing from an instruction set.
file(GLOB host_sources CONFIGURE_DEPENDS kernels/host/*.cpp)
add_objects(host "${host_sources}")
target_link_libraries(portable PRIVATE host)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -DAD_AVX2 -mavx2 -mfma -mf16c)
  # GCC 12 takes the undefined registers in its own AVX-512 headers for uninitialised ones.
  set(avx512 -DAD_AVX512 -mavx512f -mavx512bw -mfma -mf16c
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
  add_kernels(avx512 ${avx512})
  add_objects(vnni_quantized kernels/cpu/gemm_quantized.cpp ${avx512} -DAD_VNNI -mavx512vnni)
  add_objects(bf16_float kernels/cpu/gemm_float.cpp ${avx512} -DAD_BF16 -mavx512bf16)
  link_kernels(avx512_vnni avx512_common avx512_float vnni_quantized)
  link_kernels(avx512_bf16 avx512_common bf16_float vnni_quantized)
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    # Its scheduler reorders a tile's loads and spills the sums, which costs prefill a quarter of its speed.
    foreach(objects avx2_float avx512_float bf16_float)
      target_compile_options(${objects} PRIVATE "SHELL:-mllvm -enable-misched=0" -fomit-frame-pointer)
    endforeach()
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -DAD_NEON)
  set(dotprod -march=armv8.2-a+dotprod)
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    # Zig's Clang, which builds the wheel, takes -march for the name of a processor.
    set(dotprod "SHELL:-Xclang -target-feature -Xclang +dotprod")
  endif()
  add_objects(dotprod_quantized kernels/cpu/gemm_quantized.cpp -DAD_NEON -DAD_DOTPROD ${dotprod})
  link_kernels(neon_dotprod neon_common neon_float dotprod_quantized)
endif()
