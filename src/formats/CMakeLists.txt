find_package(CURL 7.70 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

kbit_library(formats
  SOURCES checkpoint_writer.cpp file_checks.cpp output.cpp repository.cpp result_files.cpp
          safetensors.cpp safetensors_header.cpp staging.cpp weight_files.cpp
          hub/backoff.cpp hub/cache.cpp hub/client.cpp hub/file_lock.cpp hub/http.cpp hub/names.cpp
          hub/partial_blob.cpp hub/refusal.cpp hub/settings.cpp hub/snapshot.cpp
          pytorch/pickle.cpp pytorch/state_dict.cpp pytorch/strided.cpp pytorch/zip.cpp
          gguf/types.cpp gguf/writer.cpp
  PUBLIC kbit_base
  PRIVATE CURL::libcurl OpenSSL::Crypto)
