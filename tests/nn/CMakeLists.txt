kbit_tests(SOURCES block_test.cpp gradient_test.cpp mla_test.cpp module_test.cpp shared_kv_test.cpp
  shared_prefix_test.cpp LIBRARIES kbit_convert)
