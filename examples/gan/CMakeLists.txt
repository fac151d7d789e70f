add_executable(gan main.cpp)
target_link_libraries(gan PRIVATE shardine::shardine)
