kbit_library(model
  SOURCES bnb_tensors.cpp config.cpp generation_config.cpp loader.cpp memory_plan.cpp
          module_reader.cpp plan.cpp policy.cpp quant_config.cpp saver.cpp sources.cpp
          stacked_experts.cpp tensor_claims.cpp
          adapter/adapter_base.cpp adapter/adapter_plan.cpp adapter/adapter_tensor.cpp
          adapter/lora_config.cpp adapter/matching.cpp adapter/peft_adapter.cpp adapter/sites.cpp
          adapter/targets.cpp
          families/baichuan.cpp families/baichuan_text.cpp families/chatglm.cpp
          families/chatglm_text.cpp families/dialects.cpp families/families.cpp families/gemma.cpp
          families/glm.cpp families/gpt2.cpp families/llama.cpp families/mistral.cpp
          families/phi3.cpp families/qwen.cpp families/rotary_config.cpp
  PUBLIC kbit_formats kbit_nn kbit_text)
