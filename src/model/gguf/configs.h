// What each of llama.cpp's architectures adds to the config of a GGUF model. architecture.cpp pairs
// these functions with the architectures.
#pragma once

namespace kbit {

class GgufConfigReader;

namespace gguf_configs {

void baichuan(GgufConfigReader& file);
void chatglm(GgufConfigReader& file);
void deepseek2(GgufConfigReader& file);
void gemma2(GgufConfigReader& file);
void gemma3(GgufConfigReader& file);
void gemma4(GgufConfigReader& file);
void glm4(GgufConfigReader& file);
void glm4_moe(GgufConfigReader& file);
void gpt2(GgufConfigReader& file);
void gpt_oss(GgufConfigReader& file);
void granite(GgufConfigReader& file);
void lfm2(GgufConfigReader& file);
void lfm3(GgufConfigReader& file);
void llama(GgufConfigReader& file);
void mistral3(GgufConfigReader& file);
void muse_glimmer(GgufConfigReader& file);
void nemotron_h(GgufConfigReader& file);
void olmo2(GgufConfigReader& file);
void phi3(GgufConfigReader& file);
void qwen2(GgufConfigReader& file);
void qwen3(GgufConfigReader& file);
void qwen3_5(GgufConfigReader& file);
void qwen3_next(GgufConfigReader& file);
void smollm3(GgufConfigReader& file);

}  // namespace gguf_configs
}  // namespace kbit
