find_package(Boost 1.74 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

# The page becomes string literals.
foreach(part html css js)
  file(READ page/page.${part} page_${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/page.${part})
endforeach()
configure_file(page/page_files.h.in generated/page_files.h @ONLY)

kbit_library(server
  PUBLIC kbit_base
  PRIVATE kbit_runtime kbit_train Boost::headers OpenSSL::Crypto)
target_include_directories(kbit_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
# None of it is hot, and Beast and JSON take long to optimize.
target_compile_options(kbit_server PRIVATE -O1)
set_source_files_properties(http/http.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(KBIT_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Asio has fences beside its locks, and ThreadSanitizer needs only the locks.
  target_compile_options(kbit_server PRIVATE -Wno-tsan)
endif()
