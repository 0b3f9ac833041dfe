kbit_tests(SOURCES model_test.cpp tokenizer_test.cpp LIBRARIES kbit_api)
