add_subdirectory(jinja)

find_package(simdjson REQUIRED)
pkg_check_modules(oniguruma REQUIRED IMPORTED_TARGET oniguruma)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

kbit_library(text
  EXCLUDE jinja
  PUBLIC kbit_base kbit_formats
  PRIVATE kbit_jinja simdjson::simdjson PkgConfig::oniguruma PkgConfig::utf8proc)
