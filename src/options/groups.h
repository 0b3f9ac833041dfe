// The groups of the option table, by the file in groups/ that holds them. Each function binds its
// rows to the fields of an options struct, whose initial values are the defaults.
#pragma once

#include <string_view>

#include "kbit/checkpoint.h"
#include "kbit/merge.h"
#include "kbit/server.h"
#include "kbit/train.h"
#include "options/option.h"

namespace kbit::options {

// quantization.cpp
inline constexpr std::string_view kQuantFormats = "nf4|fp4|int8|none|w4a16|fp8";
Group quantization_group(LoadOptions& o);

// loading.cpp
Group precision_group(LoadOptions& o);
Group device_group(LoadOptions& o);
Group placement_group(PlacementOptions& o);
Group tensor_parallel_group(LoadOptions& o);
Group engine_group(LoadOptions& o);
Group source_group(TokenizerOptions& o);
Group chat_template_group(TokenizerOptions& o);

// speculation.cpp
Group speculation_group(LoadOptions& o);

// inference.cpp
Group generation_group(GenerateOptions& o);
Group perplexity_group(EvalOptions& o);
Group pooling_group(std::string& pooling);
Group embed_group(EmbedOptions& o);
Group row_evaluation_group(RowEvalOptions& o);
Group benchmark_group(BenchOptions& o);

// data.cpp
Group data_group(RowOptions& o);
Group held_out_group(TrainOptions& o);
Group calibration_group(CalibrationOptions& o);

// methods.cpp
Group method_group(MethodOptions& o);

// online.cpp
Group rollout_group(RolloutOptions& o);
Group policy_gradient_group(PolicyGradientOptions& o);

// training.cpp
Group training_output_group(TrainOptions& o);
Group lora_group(TrainOptions& o);
Group embedding_group(TrainOptions& o);
Group batch_group(TrainOptions& o);
Group optimizer_group(OptimizerOptions& o);
Group lr_schedule_group(TrainOptions& o);
Group training_memory_group(TrainOptions& o);
Group other_trl_group(TrainOptions& o);

// publishing.cpp
Group tracking_group(TrackingOptions& o);
Group push_group(PushOptions& o);

// rewards.cpp
Group metric_group(MetricOptions& o);
Group reward_group(RewardOptions& o);

// conversion.cpp
Group quantize_group(QuantizeOptions& o);
Group merge_group(MergeOptions& o);
Group export_group(ExportOptions& o);

// serving.cpp
Group network_group(ServeOptions& o);
Group served_adapter_group(ServeOptions& o);
Group output_parser_group(ServeOptions& o);
Group kv_cache_group(ServeOptions& o);
Group other_vllm_group();

}  // namespace kbit::options
