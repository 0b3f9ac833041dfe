kbit_library(convert PUBLIC kbit_train)
