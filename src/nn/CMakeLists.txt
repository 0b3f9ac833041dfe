kbit_library(nn SOURCES batch.cpp decoder.cpp layers.cpp rotary.cpp spec.cpp PUBLIC kbit_ops)
