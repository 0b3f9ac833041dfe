kbit_library(quant
  SOURCES code_book.cpp dynamic_map.cpp four_bit.cpp nesting.cpp storage.cpp
  PUBLIC kbit_base)
