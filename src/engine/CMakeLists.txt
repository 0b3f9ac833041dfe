kbit_library(engine PUBLIC kbit_nn kbit_text)
