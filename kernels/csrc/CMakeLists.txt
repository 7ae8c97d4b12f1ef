# The kernels as a static library, for the Python module and for the tests' stand-alone runner.
add_library(fewbits_core STATIC runtime/dispatch.cpp runtime/threads.cpp matmul/matmul.cpp
                                matmul/operator.cpp)
set_target_properties(fewbits_core PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(fewbits_core PUBLIC cxx_std_17)
# The headers shared with the CUDA kernels ship in the package.
set(shared_headers ${CMAKE_CURRENT_SOURCE_DIR}/../src/fewbits/kernels/_include)
target_include_directories(fewbits_core PUBLIC . ${shared_headers})
find_package(Threads REQUIRED)
target_link_libraries(fewbits_core PUBLIC Threads::Threads)

# The objects fewbits_${name}, over the primitives of isa/${header}.h. Compiler options follow.
function(add_objects name header table sources)
  add_library(fewbits_${name} OBJECT ${sources})
  set_target_properties(fewbits_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_features(fewbits_${name} PRIVATE cxx_std_17)
  target_include_directories(fewbits_${name} PRIVATE . ${shared_headers})
  target_compile_definitions(fewbits_${name} PRIVATE FEWBITS_ISA_HEADER="isa/${header}.h"
                                                     FEWBITS_ENTRY=run_${name} FEWBITS_TABLE=${table})
  # A contracted multiply-add would give other bits than the reference.
  target_compile_options(fewbits_${name} PRIVATE -ffp-contract=off -fno-fast-math ${ARGN})
  target_sources(fewbits_core PRIVATE $<TARGET_OBJECTS:fewbits_${name}>)
endfunction()

function(add_instruction_set name)
  add_objects(${name} ${name} float_kernels_${name} "kernels.cpp;decoder/decoder.cpp" ${ARGN})
endfunction()

# The int8 matmul has more levels than the other kernels. FEWBITS_DOT marks the higher of a pair.
function(add_int8_matmul name header)
  add_objects(int8_${name} ${header} int8_kernels_${name} matmul/int8/kernels.cpp ${ARGN})
endfunction()

add_instruction_set(scalar)

# The compiler knows the target even where CMAKE_SYSTEM_PROCESSOR names the host.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FEWBITS_X86)
check_cxx_symbol_exists(__aarch64__ "" FEWBITS_ARM)
if(FEWBITS_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # On x86 GCC otherwise emits one long chain after another, which fills the processor's queues.
    set(scheduled -fschedule-insns -fsched-pressure)
    # GCC 12's if-conversion can take a scalar condition for the mask of a vector statement.
    set(avx512 -fno-tree-loop-if-convert)
  endif()
  add_instruction_set(avx2 ${avx2} ${scheduled})
  add_int8_matmul(avx2 avx2 ${avx2})
  target_compile_definitions(fewbits_core PRIVATE FEWBITS_WITH_AVX2)
  if(FEWBITS_EMULATE_AVX512) # a header that stands in for immintrin.h
    set(avx512 -Wno-psabi)
  else()
    list(APPEND avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16)
    set(vnni -mavx512vnni -mavx512vbmi)
  endif()
  add_instruction_set(avx512 ${avx2} ${scheduled} ${avx512})
  add_int8_matmul(avx512 avx512 ${avx2} ${avx512})
  add_int8_matmul(avx512_vnni avx512 ${avx2} ${avx512} ${vnni} -DFEWBITS_DOT)
  if(FEWBITS_EMULATE_AVX512)
    foreach(target core avx512 int8_avx512 int8_avx512_vnni)
      target_compile_definitions(fewbits_${target}
                                 PRIVATE FEWBITS_EMULATE_AVX512="${FEWBITS_EMULATE_AVX512}")
    endforeach()
  endif()
elseif(FEWBITS_ARM)
  add_instruction_set(neon)
  add_int8_matmul(neon neon)
  add_int8_matmul(neon_dot neon -march=armv8.2-a+dotprod -DFEWBITS_DOT)
  target_compile_definitions(fewbits_core PRIVATE FEWBITS_WITH_NEON)
endif()
