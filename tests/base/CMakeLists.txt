kbit_tests(SOURCES dtype_test.cpp files_test.cpp process_test.cpp terminal_test.cpp text_test.cpp
  thread_pool_test.cpp LIBRARIES kbit_base)
