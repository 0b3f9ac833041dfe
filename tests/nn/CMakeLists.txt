kbit_test(nn SOURCES gradient_test.cpp LIBRARIES kbit_model)
