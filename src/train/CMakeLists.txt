find_package(ZLIB REQUIRED)

kbit_library(train PUBLIC kbit_model PRIVATE ZLIB::ZLIB)
