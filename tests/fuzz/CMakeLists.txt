set(tests_folder KBIT_TESTS="${PROJECT_SOURCE_DIR}/tests")
kbit_tests(SOURCES output_target.cpp replay_test.cpp targets.cpp LIBRARIES kbit_api kbit_server)
target_compile_definitions(unit_tests PRIVATE ${tests_folder})

# It links only with libFuzzer, but is always there for the linter.
add_executable(fuzzer EXCLUDE_FROM_ALL main.cpp)
target_include_directories(fuzzer PRIVATE ..)
target_link_libraries(fuzzer PRIVATE kbit_api kbit_server)
if(KBIT_SANITIZE MATCHES fuzzer)
  target_sources(fuzzer PRIVATE output_target.cpp targets.cpp)
  target_compile_definitions(fuzzer PRIVATE ${tests_folder})
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  # The kernels parse nothing, and instrumenting them takes an hour.
  get_target_property(kernels kbit_kernels SOURCES)
  list(TRANSFORM kernels PREPEND ${PROJECT_SOURCE_DIR}/src/backend/)
  set_property(SOURCE ${kernels} TARGET_DIRECTORY kbit_kernels APPEND PROPERTY COMPILE_OPTIONS
    -fno-sanitize=all)
endif()
