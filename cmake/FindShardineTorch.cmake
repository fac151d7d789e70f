# Finds LibTorch, from pip, conda or the zip, and defines shardine::torch, and for a CUDA build
# shardine::torch_cuda.
#
# torch's own TorchConfig.cmake demands a CUDA toolkit whenever torch is a CUDA build, as PyPI's
# is. This looks, in order, in SHARDINE_TORCH_ROOT, in CMAKE_PREFIX_PATH, beside an installed
# Shardine package, and in the torch that Python imports.

set(SHARDINE_TORCH_ROOT "" CACHE PATH "A LibTorch folder, site-packages/torch, or a conda prefix")

function(_shardine_find_torch)
  if(SHARDINE_TORCH_ROOT)
    set(roots "${SHARDINE_TORCH_ROOT}")
  else()
    set(roots ${CMAKE_PREFIX_PATH})
    # torch.utils.cmake_prefix_path is <root>/share/cmake.
    list(TRANSFORM roots REPLACE "/share/cmake/?$" "")
    list(APPEND roots ${SHARDINE_TORCH_HINT})
    set(python "${Python_EXECUTABLE}")
    if(NOT python)
      find_program(python_on_path NAMES python3 python NO_CACHE)
      set(python "${python_on_path}")
    endif()
    execute_process(
      COMMAND "${python}" -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    list(APPEND roots ${package})
  endif()

  foreach(root IN LISTS roots)
    if(EXISTS "${root}/lib/libtorch_cpu.so")
      # conda's package links to libraries in the environment's prefix, where the headers are too.
      file(REAL_PATH "${root}/lib/libtorch_cpu.so" library)
      cmake_path(GET library PARENT_PATH folder)
      cmake_path(GET folder PARENT_PATH prefix)
      set(version_file "${prefix}/include/torch/headeronly/version.h")
      if(EXISTS "${version_file}")
        file(READ "${version_file}" text)
        string(REGEX MATCH "TORCH_VERSION_MAJOR ([0-9]+).*TORCH_VERSION_MINOR ([0-9]+)\n" _ "${text}")
        set(ShardineTorch_VERSION "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}" PARENT_SCOPE)
        set(ShardineTorch_PREFIX "${prefix}" PARENT_SCOPE)
        return()
      endif()
    endif()
  endforeach()
endfunction()
_shardine_find_torch()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  ShardineTorch
  REQUIRED_VARS ShardineTorch_PREFIX
  VERSION_VAR ShardineTorch_VERSION
  REASON_FAILURE_MESSAGE
    "Install torch 2.11 or later with pip or conda, or pass -DSHARDINE_TORCH_ROOT=<the LibTorch folder>.")

if(ShardineTorch_FOUND AND NOT TARGET shardine::torch)
  add_library(shardine::torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(
    shardine::torch INTERFACE "${ShardineTorch_PREFIX}/include"
                              "${ShardineTorch_PREFIX}/include/torch/csrc/api/include")
  target_link_libraries(shardine::torch INTERFACE "${ShardineTorch_PREFIX}/lib/libtorch_cpu.so"
                                                  "${ShardineTorch_PREFIX}/lib/libc10.so")
  # conda's torch needs conda's C++ runtime, which may be newer than the compiler's.
  if(EXISTS "${ShardineTorch_PREFIX}/conda-meta" AND EXISTS "${ShardineTorch_PREFIX}/lib/libstdc++.so.6")
    target_link_libraries(shardine::torch INTERFACE "${ShardineTorch_PREFIX}/lib/libstdc++.so.6")
  endif()
  target_link_options(shardine::torch INTERFACE "LINKER:-rpath-link,${ShardineTorch_PREFIX}/lib")
  target_compile_definitions(shardine::torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
  target_compile_features(shardine::torch INTERFACE cxx_std_20)

  # A program calls nothing in this library, which registers itself when it is loaded.
  if(EXISTS "${ShardineTorch_PREFIX}/lib/libtorch_cuda.so")
    add_library(shardine::torch_cuda INTERFACE IMPORTED GLOBAL)
    target_link_libraries(
      shardine::torch_cuda INTERFACE shardine::torch -Wl,--push-state,--no-as-needed
                                     "${ShardineTorch_PREFIX}/lib/libtorch_cuda.so" -Wl,--pop-state
                                     "${ShardineTorch_PREFIX}/lib/libc10_cuda.so")
  endif()
endif()
