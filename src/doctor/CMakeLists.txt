kbit_library(doctor PUBLIC kbit_train)
