kbit_library(nn PUBLIC kbit_ops)
