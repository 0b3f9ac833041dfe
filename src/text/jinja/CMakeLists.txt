pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

kbit_library(jinja PUBLIC kbit_base PRIVATE PkgConfig::utf8proc)
