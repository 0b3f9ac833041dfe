kbit_library(options PUBLIC kbit_base)
