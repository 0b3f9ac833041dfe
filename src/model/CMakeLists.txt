kbit_library(model PUBLIC kbit_formats kbit_nn kbit_text)
