kbit_tests(
  SOURCES download_test.cpp gguf_test.cpp mock_hub.cpp output_test.cpp pytorch_test.cpp
          repository_test.cpp safetensors_test.cpp
  LIBRARIES kbit_formats)
