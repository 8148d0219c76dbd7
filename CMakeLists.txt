# One library per instruction set, from the same sources; `kernels/native.py` picks one at run time.
# They include neither torch's headers nor Python's, so one build serves every version of both.
cmake_minimum_required(VERSION 3.18)
project(autodeploy LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS kernels/cpu/*.cpp)

function(add_kernels isa)
  string(TOUPPER ${isa} macro)
  add_library(${isa} MODULE ${sources})
  target_compile_features(${isa} PRIVATE cxx_std_20)
  target_compile_definitions(${isa} PRIVATE AD_${macro})
  # The compiler must not fuse multiplies and adds by itself: it would do so differently in each tile shape.
  target_compile_options(${isa} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN})
  # Parsing these takes longer than compiling most of the sources does.
  target_precompile_headers(${isa} PRIVATE <algorithm> <cmath> <mutex> <numeric> <span> <stdexcept> <string> <vector>)
  if(isa MATCHES "^avx")
    target_precompile_headers(${isa} PRIVATE <immintrin.h>)
  endif()
  target_link_libraries(${isa} PRIVATE Threads::Threads)
  set_target_properties(${isa} PROPERTIES
    PREFIX libautodeploy_ SUFFIX .so CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  install(TARGETS ${isa} LIBRARY DESTINATION autodeploy/kernels/lib)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon)
endif()
