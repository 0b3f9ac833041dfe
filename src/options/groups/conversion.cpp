// The options of quantize, merge and export.
#include "options/groups.h"
#include "options/values.h"

namespace kbit::options {
namespace {

void add_into(Group& group, std::string& target) {
  group.add("into", one_of("dequantized|original", target, "BASE"),
            "The base to merge the adapter into: dequantized, which it was trained on, or the "
            "original from before quantization");
}

template <class Options>
void add_checkpoint_options(Group& group, Options& o) {
  group.add("max-shard-size", byte_size(o.max_shard_size), "Max size of each safetensors file");
  group.add("overwrite", flag(o.overwrite), "Replace the checkpoint in --output-dir",
            {.aliases = {"overwrite-output-dir"}});
}

}  // namespace

Group quantize_group(QuantizeOptions& o) {
  Group group{"Checkpoint"};
  add_checkpoint_options(group, o);
  return group;
}

Group merge_group(MergeOptions& o) {
  Group group{"Merged checkpoint"};
  add_into(group, o.into);
  group.add("output-dtype", dtype(o.output_dtype),
            "The type of the merged weights: {}; auto is the checkpoint's, or float32 if that "
            "would round much of the update away");
  group.add("requantize", flag(o.requantize),
            "Quantize the merged weights in the base's format, or in that of --quant");
  add_checkpoint_options(group, o);
  return group;
}

Group export_group(ExportOptions& o) {
  Group group{"GGUF"};
  group.add("type", one_of("f32|f16|bf16|q8_0|q6_k|q5_k_m|q4_k_m|q4_0", o.type, "TYPE"),
            "The GGUF file type: {}",
            {.aliases = {"outtype"},
             .default_text = "q8_0, a GGUF base's own types, or f16 with --adapter-only"});
  add_into(group, o.into);
  group.add("adapter-only", flag(o.adapter_only), "Write the adapter alone, as a GGUF LoRA");
  group.add("max-model-len", integer(o.max_model_len, 1),
            "The context length to declare in the file",
            {.default_text = "the longest at which llama.cpp is exact"});
  group.add("overwrite", flag(o.overwrite),
            "Replace the GGUF file and its Modelfile if they exist");
  return group;
}

}  // namespace kbit::options
