kbit_tests(
  SOURCES answer_scoring_test.cpp batches_test.cpp chat_labels_test.cpp dataset_test.cpp
    data_shaping_test.cpp lr_schedule_test.cpp method_rows_test.cpp objectives_test.cpp
    report_test.cpp template_labels_test.cpp
  LIBRARIES kbit_train)
kbit_tests(SOURCES rewards_test.cpp statistics_test.cpp LIBRARIES kbit_train)

foreach(driver optimizer_driver reward_driver)
  add_executable(${driver} ${driver}.cpp)
  target_link_libraries(${driver} PRIVATE kbit_train)
  set_target_properties(${driver} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endforeach()
