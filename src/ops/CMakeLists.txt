kbit_library(ops PUBLIC kbit_dist)
