find_package(ZLIB REQUIRED)

kbit_library(train PUBLIC kbit_runtime PRIVATE kbit_options ZLIB::ZLIB)
