# nlohmann-json, for checkpoints: an installed one, else that of the Python environment, else a
# download. Only Shardine's own sources include it.

add_library(shardine_json INTERFACE)
find_package(nlohmann_json 3.11 QUIET)
if(nlohmann_json_FOUND)
  target_link_libraries(shardine_json INTERFACE nlohmann_json::nlohmann_json)
  return()
endif()

set(python "${Python_EXECUTABLE}")
if(NOT python)
  set(python python3)
endif()
execute_process(COMMAND "${python}" -c "import nlohmann_json as j; print(j.__path__[0])"
                OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(SHARDINE_JSON_HEADERS nlohmann/json.hpp HINTS "${package}/include" NO_CACHE)
if(NOT SHARDINE_JSON_HEADERS)
  message(STATUS "Downloading nlohmann-json. To build offline, install it or `pip install nlohmann-json`.")
  include(FetchContent)
  FetchContent_Declare(json URL https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz
                       URL_HASH SHA256=42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa
                       SOURCE_SUBDIR headers_only)
  FetchContent_MakeAvailable(json)
  set(SHARDINE_JSON_HEADERS "${json_SOURCE_DIR}/include")
endif()
target_include_directories(shardine_json SYSTEM INTERFACE "${SHARDINE_JSON_HEADERS}")
