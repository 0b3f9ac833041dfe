find_package(ZLIB REQUIRED)

kbit_library(train PUBLIC kbit_runtime PRIVATE kbit_options ZLIB::ZLIB)

# Trackers and the hub are reached through this script, which the program looks for in ../share.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/kbit)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/kbit/_integrations.py
  ${PROJECT_BINARY_DIR}/share/kbit/_integrations.py SYMBOLIC)
