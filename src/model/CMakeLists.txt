kbit_library(model
  SOURCES bnb_tensors.cpp companions.cpp config.cpp digest.cpp generation_config.cpp loader.cpp
          memory_plan.cpp module_reader.cpp plan.cpp policy.cpp quant_config.cpp saver.cpp
          host_encoder.cpp slices.cpp sources.cpp stacked_experts.cpp tensor_claims.cpp
          calibration/calibrator.cpp calibration/layerwise.cpp
          adapter/adapter_base.cpp adapter/adapter_plan.cpp adapter/adapter_tensor.cpp
          adapter/lora_config.cpp adapter/matching.cpp adapter/peft_adapter.cpp adapter/sites.cpp
          adapter/base_check.cpp adapter/decoded_rows.cpp adapter/fingerprint.cpp
          adapter/resizing.cpp adapter/targets.cpp adapter/token_rows.cpp
          families/baichuan.cpp families/baichuan_text.cpp families/chatglm.cpp
          families/chatglm_text.cpp families/dialects.cpp families/families.cpp families/gemma.cpp
          families/glm.cpp families/gpt2.cpp families/llama.cpp families/mistral.cpp
          families/phi3.cpp families/qwen.cpp families/rotary_config.cpp
          merge/merged_model.cpp merge/merged_reader.cpp merge/merger.cpp
          merge/updates.cpp
          gguf/adapter_weights.cpp gguf/architecture.cpp gguf/file_types.cpp gguf/layout.cpp
          gguf/model_weights.cpp gguf/pre_tokenizers.cpp gguf/vocabulary.cpp
          ollama/chat_outline.cpp ollama/go_template.cpp ollama/modelfile.cpp
  PUBLIC kbit_formats kbit_nn kbit_text)
