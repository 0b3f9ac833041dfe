add_subdirectory(http)

find_package(OpenSSL REQUIRED COMPONENTS Crypto)

# The page becomes string literals.
foreach(part html css js)
  file(READ page/page.${part} page_${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/page.${part})
endforeach()
configure_file(page/page_files.h.in generated/page_files.h @ONLY)

kbit_library(server
  EXCLUDE http
  PUBLIC kbit_base
  PRIVATE kbit_http kbit_runtime kbit_train OpenSSL::Crypto)
target_include_directories(kbit_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
# None of it is hot, and JSON takes long to optimize.
target_compile_options(kbit_server PRIVATE -O1)
