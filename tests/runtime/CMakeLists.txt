kbit_tests(SOURCES completion_sampler_test.cpp placement_test.cpp ranks_test.cpp LIBRARIES kbit_train)
