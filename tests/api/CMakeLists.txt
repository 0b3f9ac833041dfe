kbit_test(api SOURCES model_test.cpp LIBRARIES kbit_api)
