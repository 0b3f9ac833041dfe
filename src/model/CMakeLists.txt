kbit_library(model
  SOURCES config.cpp families/families.cpp families/llama.cpp families/rotary_config.cpp
          generation_config.cpp loader.cpp memory_plan.cpp plan.cpp policy.cpp sources.cpp
  PUBLIC kbit_formats kbit_nn)
