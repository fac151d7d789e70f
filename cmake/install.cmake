include(CMakePackageConfigHelpers)

# The folders are fixed, since the Python package has the same layout. A program finds torch through
# the paths that shardine::torch gives it; the installed library holds none.
install(TARGETS shardine EXPORT shardine LIBRARY DESTINATION lib)
install(DIRECTORY include/shardine DESTINATION include)
install(EXPORT shardine NAMESPACE shardine:: FILE shardine-targets.cmake DESTINATION lib/cmake/shardine)

configure_file(cmake/shardine-config.cmake.in package/shardine-config.cmake @ONLY)
write_basic_package_version_file(package/shardine-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/package/shardine-config.cmake"
              "${PROJECT_BINARY_DIR}/package/shardine-config-version.cmake"
              cmake/FindShardineTorch.cmake DESTINATION lib/cmake/shardine)
