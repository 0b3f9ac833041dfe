kbit_tests(SOURCES four_bit_test.cpp search_test.cpp LIBRARIES kbit_quant)
