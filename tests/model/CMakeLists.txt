kbit_test(model SOURCES config_test.cpp plan_test.cpp LIBRARIES kbit_model)
