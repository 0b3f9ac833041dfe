pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(yaml_cpp REQUIRED IMPORTED_TARGET yaml-cpp)

kbit_sources(sources)
add_executable(kbit ${sources})
target_link_libraries(kbit
  PRIVATE kbit_api kbit_base kbit_options kbit_server PkgConfig::libedit PkgConfig::yaml_cpp)
