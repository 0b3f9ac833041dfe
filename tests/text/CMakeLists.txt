if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/jinja/CMakeLists.txt)
  add_subdirectory(jinja)
endif()

kbit_tests(
  SOURCES chat_format_test.cpp output_parser_test.cpp streaming_test.cpp tokenizer_test.cpp
  LIBRARIES kbit_text)
