cmake_minimum_required(VERSION 3.25)
project(minimal LANGUAGES CXX)

if(NOT TARGET shardine::shardine)
  find_package(shardine REQUIRED)
endif()

add_executable(minimal main.cpp)
target_link_libraries(minimal PRIVATE shardine::shardine)
