kbit_library(api PUBLIC kbit_base PRIVATE kbit_convert kbit_doctor kbit_runtime kbit_train)
