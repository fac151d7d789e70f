cmake_minimum_required(VERSION 3.25)
project(shardine VERSION 0.1.0 LANGUAGES CXX)

option(SHARDINE_EXAMPLES "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(SHARDINE_TESTS "Build the C++ tests" OFF)
option(SHARDINE_PYTHON "Build the Python extension" OFF)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Shardine runs on Linux only: it needs memfd, futex and pidfd.")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A fused multiply-add rounds once where DDP, and a CPU without one, round twice.
add_compile_options(-Wall -Wextra -ffp-contract=off)
# g++ 12 raises this in its own AVX-512 header, and in c10's SmallVector.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
find_package(ShardineTorch 2.11 REQUIRED)

add_subdirectory(src)
include(cmake/install.cmake)

if(SHARDINE_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(SHARDINE_EXAMPLES)
  add_subdirectory(examples/gpt)
  add_subdirectory(examples/minimal)
  add_subdirectory(benchmarks)
endif()
if(SHARDINE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
