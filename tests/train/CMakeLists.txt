kbit_test(train_data
  SOURCES batches_test.cpp chat_labels_test.cpp dataset_test.cpp schedule_test.cpp
  LIBRARIES kbit_train_data)
target_compile_definitions(train_data_test
  PRIVATE KBIT_SHARED_DATA="${PROJECT_SOURCE_DIR}/../shared/data")
