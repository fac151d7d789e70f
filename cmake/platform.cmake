# Refuses a system or a compiler that cannot build Shardine, in a sentence. The system comes first,
# so that nobody installs a compiler only to learn that it will not help.

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Shardine runs on Linux only: it needs memfd, futex and pidfd.")
endif()

enable_language(CXX)
set(oldest_GNU 11)
set(oldest_Clang 16) # the first whose lambdas capture structured bindings
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
  message(FATAL_ERROR "Shardine needs g++ ${oldest_GNU} or clang ${oldest_Clang}, or later, and "
                      "${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer one.")
endif()
