// DeepSeek-R1, Qwen3, GLM-4.5 and most others: <think>reasoning</think>answer
#include "text/output/reasoning_syntax.h"

namespace kbit::text {

extern const ReasoningSyntax kThinkTags{
    .names = {"qwen3", "deepseek_r1", "glm45", "nemotron_v3", "olmo3"},
    .signatures = {"<think>", "</think>"},
    .opener = "<think>",
    .closer = "</think>"};

}  // namespace kbit::text
