kbit_library(ops SOURCES arithmetic.cpp layers.cpp low_rank.cpp tape.cpp PUBLIC kbit_dist)
