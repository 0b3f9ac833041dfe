kbit_tests(SOURCES adapter_test.cpp config_test.cpp plan_test.cpp LIBRARIES kbit_model)
