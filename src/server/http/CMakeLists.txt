find_package(Boost 1.74 REQUIRED)

# A library of its own, so that a unity build parses Asio and Beast once, apart from the routes.
kbit_library(http PUBLIC kbit_base PRIVATE Boost::headers)
target_compile_definitions(kbit_http PRIVATE BOOST_ASIO_NO_DEPRECATED)
# None of it is hot, and Beast takes long to optimize.
target_compile_options(kbit_http PRIVATE -O1)
if(KBIT_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Asio has fences beside its locks, and ThreadSanitizer needs only the locks.
  target_compile_options(kbit_http PRIVATE -Wno-tsan)
endif()
