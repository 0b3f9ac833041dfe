kbit_test(api SOURCES model_test.cpp tokenizer_test.cpp LIBRARIES kbit_api)
target_compile_definitions(api_test PRIVATE KBIT_SHARED_DATA="${PROJECT_SOURCE_DIR}/../shared/data")
