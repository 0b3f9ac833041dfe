kbit_library(runtime PUBLIC kbit_engine kbit_model)
