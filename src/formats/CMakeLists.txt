find_package(CURL 7.70 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

kbit_library(formats PUBLIC kbit_base PRIVATE CURL::libcurl OpenSSL::Crypto)
