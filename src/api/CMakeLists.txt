kbit_library(api PUBLIC kbit_base PRIVATE kbit_engine kbit_model kbit_train)
