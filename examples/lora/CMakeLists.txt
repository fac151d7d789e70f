add_executable(lora main.cpp)
target_link_libraries(lora PRIVATE shardine::shardine)
