kbit_tests(SOURCES cache_manager_test.cpp call_variants_test.cpp
  draft_model_test.cpp engine_test.cpp gpu_engine_test.cpp grammar_test.cpp
  recurrent_test.cpp scheduler_test.cpp sliding_window_test.cpp speculative_test.cpp tool_syntax_test.cpp
  LIBRARIES kbit_engine kbit_model)
# It replaces operator new, and so cannot share a program with the other tests or a sanitizer.
if(NOT KBIT_SANITIZE)
  kbit_test_program(allocation_test allocation_test.cpp)
  target_link_libraries(allocation_test PRIVATE kbit_engine kbit_model)
endif()

add_executable(schema_driver schema_driver.cpp)
target_link_libraries(schema_driver PRIVATE kbit_engine)
set_target_properties(schema_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
