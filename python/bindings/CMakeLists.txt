find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_library(SHARDINE_TORCH_PYTHON torch_python PATHS "${ShardineTorch_PREFIX}/lib" NO_DEFAULT_PATH REQUIRED NO_CACHE)

# pybind11 is the copy that torch ships: only that one is sure to know torch's bound types.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(SHARDINE_CHECKPOINTS)
  list(FILTER sources EXCLUDE REGEX "/no_checkpoint.cpp$")
else()
  list(FILTER sources EXCLUDE REGEX "/(checkpoint|parity|remote_store|weights).cpp$")
endif()
Python_add_library(_C MODULE WITH_SOABI ${sources})
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden
                                    INSTALL_RPATH "$ORIGIN/lib")
target_compile_options(_C PRIVATE $<$<CONFIG:Release>:-O2>)
target_link_libraries(_C PRIVATE shardine::shardine shardine_internals "${SHARDINE_TORCH_PYTHON}")

file(CONFIGURE OUTPUT _build.py CONTENT "VERSION = \"${PROJECT_VERSION}\"\nTORCH = \"${ShardineTorch_VERSION}\"\n")
install(TARGETS _C LIBRARY DESTINATION .)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_build.py" DESTINATION .)
