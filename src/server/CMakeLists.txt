add_subdirectory(http)

find_package(OpenSSL REQUIRED COMPONENTS Crypto)

include(page/embed.cmake)

kbit_library(server
  EXCLUDE http
  PUBLIC kbit_base
  PRIVATE kbit_http kbit_runtime kbit_train OpenSSL::Crypto)
target_include_directories(kbit_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
# None of it is hot, and JSON takes long to optimize.
target_compile_options(kbit_server PRIVATE -O1)
