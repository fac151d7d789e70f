cmake_minimum_required(VERSION 3.25)
project(shardine VERSION 0.2.0 LANGUAGES NONE)

option(SHARDINE_EXAMPLES "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(SHARDINE_TESTS "Build the C++ tests" OFF)
option(SHARDINE_GPU_CHECK "Build what scripts/gpu-check runs" OFF)
option(SHARDINE_PYTHON "Build the Python extension" OFF)
option(SHARDINE_CHECKPOINTS "Build checkpoints and the Trainer, which need nlohmann-json" ON)
set(SHARDINE_CUDA AUTO CACHE STRING "Build the CUDA plugin: ON, OFF, or AUTO where nvcc and torch allow")

include(cmake/platform.cmake)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A fused multiply-add rounds once where DDP, and a CPU without one, round twice.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>")
# g++ 12 raises this in its own AVX-512 header, and in c10's SmallVector.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized>)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
find_package(ShardineTorch 2.11 REQUIRED)
if(SKBUILD)
  # A wheel travels, so the file names in its error messages leave out this machine's folders.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffile-prefix-map=${PROJECT_SOURCE_DIR}=shardine>"
                      "$<$<COMPILE_LANGUAGE:CXX>:-ffile-prefix-map=${ShardineTorch_PREFIX}=torch>")
endif()

add_subdirectory(src)
include(cmake/install.cmake)
if(SHARDINE_CUDA)
  include(cmake/cuda.cmake)
endif()

if(SHARDINE_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(SHARDINE_EXAMPLES)
  add_subdirectory(examples/gan)
  add_subdirectory(examples/gpt)
  add_subdirectory(examples/lora)
  add_subdirectory(examples/minimal)
  add_subdirectory(benchmarks)
endif()
if(SHARDINE_TESTS OR SHARDINE_GPU_CHECK) # these need no GoogleTest
  add_subdirectory(tests/support/accelerator)
  add_subdirectory(tests/gpu)
endif()
if(SHARDINE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
