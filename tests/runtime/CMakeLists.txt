kbit_tests(SOURCES ranks_test.cpp LIBRARIES kbit_train)
