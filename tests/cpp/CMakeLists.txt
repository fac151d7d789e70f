include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(
  googletest URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz SYSTEM
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

function(shardine_test_program name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${name} PRIVATE -O0) # they compile in a third of the time
  target_link_libraries(${name} PRIVATE shardine::shardine shardine_internals GTest::gtest)
  target_include_directories(${name} PRIVATE ../support)
endfunction()

# Every rank runs every test of this program.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
shardine_test_program(shardine_tests main.cpp ../support/file_faults.cpp ${sources})
target_link_libraries(shardine_tests PRIVATE simulated)
if(SHARDINE_TEST_CUDA)
  target_link_libraries(shardine_tests PRIVATE shardine::torch_cuda)
endif()
add_test(NAME 1_rank COMMAND shardine_tests 1)
# These run only with `ctest -C Long`.
set(when_2_gloo CONFIGURATIONS Long)
set(when_3_native CONFIGURATIONS Long)
set(when_4_gloo CONFIGURATIONS Long)
foreach(ranks 2 3 4)
  add_test(NAME ${ranks}_ranks_shared_memory COMMAND shardine_tests ${ranks})
  add_test(NAME ${ranks}_ranks_gloo COMMAND shardine_tests ${ranks} ${when_${ranks}_gloo})
  add_test(NAME ${ranks}_ranks_native COMMAND shardine_tests ${ranks} ${when_${ranks}_native})
  set_tests_properties(${ranks}_ranks_native PROPERTIES ENVIRONMENT
                       "SHARDINE_SHARED_MEMORY=0;SHARDINE_COLLECTIVES=native")
  set_tests_properties(${ranks}_ranks_shared_memory PROPERTIES ENVIRONMENT SHARDINE_SHARED_MEMORY=1)
  set_tests_properties(${ranks}_ranks_gloo PROPERTIES ENVIRONMENT SHARDINE_SHARED_MEMORY=0)
endforeach()

# The same faults for the Python tests.
add_library(file_faults SHARED ../support/file_faults.cpp)
target_compile_features(file_faults PRIVATE cxx_std_20)

# Jobs that go wrong on purpose. tests/python/test_launch.py runs them.
shardine_test_program(faults ../support/faults.cpp)

# A small fit, which tests/python/trainer runs.
shardine_test_program(training_job ../support/training_job.cpp)
target_link_libraries(training_job PRIVATE file_faults ${CMAKE_DL_LIBS})

# Runs exported models and loads state dicts, for tests/python/from_cpp.
shardine_test_program(files_job ../support/files_job.cpp)
target_link_libraries(files_job PRIVATE simulated)

# It links only the lowest parts, so that `make tsan` builds no more.
add_executable(protocol_tests ../support/protocol.cpp ../support/monitors.cpp
                              ../../src/engine/route/staged_reducer.cpp)
target_compile_options(protocol_tests PRIVATE -O0)
target_link_libraries(protocol_tests PRIVATE shardine_base shardine_compat shardine_device shardine_comm
                                             shardine_sharding shardine_internals GTest::gtest_main
                                             ${CMAKE_DL_LIBS})
target_link_options(protocol_tests PRIVATE LINKER:--wrap=mmap,--wrap=munmap)
add_test(NAME protocol COMMAND protocol_tests)
