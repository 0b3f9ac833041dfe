pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

kbit_library(jinja
  SOURCES
    template.cpp
    # Syntax
    expression_parser.cpp lexer.cpp parser.cpp resolver.cpp token_stream.cpp
    # Strings and values
    access.cpp comparison.cpp format_spec.cpp formatting.cpp iteration.cpp json_conversion.cpp
    numbers.cpp object.cpp operators.cpp printing.cpp text.cpp text_operations.cpp unicode.cpp
    value.cpp
    # Running
    evaluate.cpp execute.cpp loop.cpp macro.cpp sandbox.cpp
    # What templates can call
    builtins.cpp container_methods.cpp global_functions.cpp sequence_filters.cpp
    string_methods.cpp text_filters.cpp value_filters.cpp value_tests.cpp
  PUBLIC kbit_base
  PRIVATE PkgConfig::utf8proc)
