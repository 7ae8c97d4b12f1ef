# The kernels in a program of their own, which can be sanitized, cross-compiled or emulated.
cmake_minimum_required(VERSION 3.18...3.31)
project(fewbits_runner LANGUAGES CXX)

# GCC 12 reports its own AVX-512 header's deliberately undefined vectors as uninitialized.
add_compile_options(-Wall -Wextra -Werror "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
if(EMULATE_AVX512)
  set(FEWBITS_EMULATE_AVX512 "${CMAKE_CURRENT_SOURCE_DIR}/emulated_avx512.h")
endif()
add_subdirectory(../../csrc csrc)
# The other instruction sets need only compile.
foreach(isa scalar avx2 avx512 neon)
  foreach(target fewbits_${isa} fewbits_int8_${isa} fewbits_int8_${isa}_vnni)
    if(TARGET ${target} AND NOT isa IN_LIST TESTED)
      target_compile_options(${target} PRIVATE -O0)
      target_compile_definitions(${target} PRIVATE FEWBITS_INLINE=inline FEWBITS_INLINE_LAMBDA=)
    endif()
  endforeach()
endforeach()
add_executable(runner runner.cpp)
target_link_libraries(runner PRIVATE fewbits_core)
# What bochs.py loads, where the installed extension is not the build in question.
if(TARGET fewbits_avx512)
  add_library(kernels SHARED EXCLUDE_FROM_ALL $<TARGET_OBJECTS:fewbits_avx512>)
  target_link_libraries(kernels PRIVATE fewbits_core)
endif()
