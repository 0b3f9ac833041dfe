set(tests_folder KBIT_TESTS="${PROJECT_SOURCE_DIR}/tests")
kbit_tests(SOURCES replay_test.cpp targets.cpp LIBRARIES kbit_server)
target_compile_definitions(unit_tests PRIVATE ${tests_folder})

# It links only with libFuzzer, but is always there for the linter.
add_executable(fuzzer EXCLUDE_FROM_ALL main.cpp)
target_include_directories(fuzzer PRIVATE ..)
target_link_libraries(fuzzer PRIVATE kbit_server)
if(KBIT_SANITIZE MATCHES fuzzer)
  target_sources(fuzzer PRIVATE targets.cpp)
  target_compile_definitions(fuzzer PRIVATE ${tests_folder})
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  # Coverage of the kernels guides nothing, and would take most of the time.
  target_compile_options(kbit_kernels PRIVATE
    -fno-sanitize-coverage=inline-8bit-counters,pc-table,trace-cmp,indirect-calls,stack-depth)
endif()
