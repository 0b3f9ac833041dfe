kbit_test(quant SOURCES four_bit_test.cpp LIBRARIES kbit_quant)
