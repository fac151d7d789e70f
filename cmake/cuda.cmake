# The plugin with the CUDA kernels and the NCCL link. Without it, CUDA tensors take ATen's path.

set(missing "")
if(NOT TARGET shardine::torch_cuda)
  set(missing "a CUDA build of torch")
else()
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(missing "a working nvcc")
  endif()
endif()
if(missing AND SHARDINE_CUDA STREQUAL "AUTO")
  message(STATUS "Shardine's CUDA plugin is not built: it needs ${missing}.")
  return()
elseif(missing)
  message(FATAL_ERROR "SHARDINE_CUDA is on, and needs ${missing}.")
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75) # with PTX, which the driver compiles for any later GPU
endif()
enable_language(CUDA)

add_library(shardine_cuda MODULE src/optim/cuda/kernels.cu src/optim/cuda/launchers.cpp)
set_target_properties(shardine_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY "$<TARGET_FILE_DIR:shardine>"
                                               CUDA_STANDARD 20 INSTALL_RPATH "$ORIGIN")
target_include_directories(shardine_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(shardine_cuda PRIVATE shardine shardine_internals shardine::torch_cuda)
# The first lets kernels call the rules, which are constexpr; the second keeps the CPU's bits. A
# call of host code from a kernel is only a warning by default, and leaves a kernel that does nothing.
set(nvcc_flags --expt-relaxed-constexpr -fmad=false --diag-error=20011,20014)
target_compile_options(shardine_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
install(TARGETS shardine_cuda LIBRARY DESTINATION lib)

# The NCCL that torch itself loads: pip's lies beside torch, and conda's in its prefix.
set(nccl_roots "${ShardineTorch_PREFIX}/../nvidia/nccl" "${ShardineTorch_PREFIX}")
find_path(SHARDINE_NCCL_HEADERS nccl.h HINTS ${nccl_roots} PATH_SUFFIXES include)
find_library(SHARDINE_NCCL_LIBRARY NAMES libnccl.so.2 nccl HINTS ${nccl_roots} PATH_SUFFIXES lib)
if(SHARDINE_NCCL_HEADERS AND SHARDINE_NCCL_LIBRARY)
  target_sources(shardine_cuda PRIVATE src/comm/nccl/nccl_link.cpp)
  target_include_directories(shardine_cuda SYSTEM BEFORE PRIVATE "${SHARDINE_NCCL_HEADERS}")
  target_link_libraries(shardine_cuda PRIVATE "${SHARDINE_NCCL_LIBRARY}")
elseif(SHARDINE_CUDA STREQUAL "AUTO")
  message(WARNING "NCCL was not found, so Shardine's CUDA plugin gets kernels but no link between GPUs.")
else()
  message(FATAL_ERROR "SHARDINE_CUDA is on, and needs NCCL. Add its folder to CMAKE_PREFIX_PATH.")
endif()
