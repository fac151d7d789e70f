add_library(gpt_model STATIC gpt.cpp)
target_include_directories(gpt_model PUBLIC .)
target_link_libraries(gpt_model PUBLIC shardine::shardine)

add_executable(gpt main.cpp flags.cpp text.cpp)
target_link_libraries(gpt PRIVATE gpt_model)
