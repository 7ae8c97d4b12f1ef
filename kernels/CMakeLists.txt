cmake_minimum_required(VERSION 3.18...3.31)
project(fewbits_kernels LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc)
nanobind_add_module(_native csrc/runtime/bindings.cpp)
target_link_libraries(_native PRIVATE fewbits_core)
install(TARGETS _native LIBRARY DESTINATION fewbits/kernels)
