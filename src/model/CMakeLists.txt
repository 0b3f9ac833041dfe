kbit_library(model
  SOURCES bnb_tensors.cpp config.cpp families/families.cpp families/llama.cpp
          families/rotary_config.cpp generation_config.cpp loader.cpp memory_plan.cpp
          module_reader.cpp plan.cpp policy.cpp quant_config.cpp saver.cpp sources.cpp
          tensor_claims.cpp
          families/baichuan_text.cpp families/chatglm_text.cpp families/dialects.cpp
  PUBLIC kbit_formats kbit_nn kbit_text)
