kbit_library(quant
  SOURCES code_book.cpp dither.cpp dynamic_map.cpp four_bit.cpp int8.cpp nesting.cpp search.cpp
          slicing.cpp storage.cpp
  PUBLIC kbit_base)
