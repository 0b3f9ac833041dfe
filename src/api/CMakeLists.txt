kbit_library(api
  SOURCES bench.cpp doctor.cpp evaluate.cpp fit.cpp generate.cpp inspect.cpp load.cpp
          model_files.cpp planning.cpp quantize.cpp tokenizer.cpp
  PUBLIC kbit_base
  PRIVATE kbit_engine kbit_model)
