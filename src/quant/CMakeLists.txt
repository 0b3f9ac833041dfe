kbit_library(quant PUBLIC kbit_base)
