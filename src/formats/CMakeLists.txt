find_package(CURL 7.70 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

kbit_library(formats PUBLIC kbit_base kbit_quant PRIVATE CURL::libcurl OpenSSL::Crypto)
