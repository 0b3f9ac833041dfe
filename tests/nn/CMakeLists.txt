kbit_tests(SOURCES gradient_test.cpp LIBRARIES kbit_model)
