add_library(shardine SHARED)
add_library(shardine::shardine ALIAS shardine)
target_include_directories(shardine PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                           "$<INSTALL_INTERFACE:include>")
target_link_libraries(shardine PUBLIC shardine::torch PRIVATE ${CMAKE_DL_LIBS})

# The private headers, for the library and for the bindings, tests and benchmarks that reach in.
add_library(shardine_internals INTERFACE)
target_include_directories(shardine_internals INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}"
                                                        "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(shardine_internals INTERFACE shardine::torch)

# torch's headers are the cost of a build, so the sources of one part compile as one file.
function(shardine_part name)
  list(TRANSFORM ARGN APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  add_library(shardine_${name} OBJECT ${sources})
  set_target_properties(shardine_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(shardine_${name} PRIVATE -fno-semantic-interposition)
  target_link_libraries(shardine_${name} PRIVATE shardine_internals)
  target_sources(shardine PRIVATE $<TARGET_OBJECTS:shardine_${name}>)
endfunction()

shardine_part(base base)
shardine_part(compat compat)
shardine_part(device device)
shardine_part(comm comm comm/shared comm/c10d)
shardine_part(sharding sharding)
shardine_part(engine engine engine/edits engine/parameter engine/pass)
shardine_part(route engine/route)
shardine_part(optim optim optim/aten optim/cpu optim/grid optim/matrix)
shardine_part(frontend frontend)
shardine_part(launch frontend/launch)
if(SHARDINE_CHECKPOINTS)
  include(../cmake/json.cmake)
  target_link_libraries(shardine_internals INTERFACE shardine_json)
  shardine_part(checkpoint checkpoint checkpoint/format checkpoint/reading checkpoint/store
                checkpoint/weights)
  shardine_part(exported frontend/exported)
  shardine_part(saving frontend/saving)
  shardine_part(train train train/log)
endif()

foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT "stand_ins/gloo/${header}"
       CONTENT "#include \"compat/gloo_declarations.h\"\n")
endforeach()
target_include_directories(shardine_compat PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/stand_ins")

# The optimizer's kernels, once per instruction set. The baseline comes first, so that the linker
# takes any inline function that they share from there.
function(shardine_kernels capability)
  set(target shardine_kernels_${capability})
  add_library(${target} OBJECT optim/cpu/vectorized/kernels.cpp)
  target_compile_definitions(${target} PRIVATE CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  target_compile_options(${target} PRIVATE -O3 -fno-math-errno -fno-trapping-math -Wno-psabi ${ARGN})
  target_link_libraries(${target} PRIVATE shardine_internals)
  target_sources(shardine PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

shardine_kernels(DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  shardine_kernels(AVX2 -mavx2 -mfma -mf16c)
  shardine_kernels(AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
endif()
