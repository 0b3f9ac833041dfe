kbit_test(formats
  SOURCES download_test.cpp mock_hub.cpp repository_test.cpp safetensors_test.cpp
  LIBRARIES kbit_formats)
