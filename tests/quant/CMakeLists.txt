kbit_tests(SOURCES four_bit_test.cpp scale_search_test.cpp LIBRARIES kbit_quant)
