#include "model/gguf/layout.h"

#include <algorithm>
#include <array>
#include <climits>
#include <span>
#include <utility>

#include <fmt/format.h>

#include "base/error.h"
#include "model/gguf/blocks/blocks.h"
#include "model/gguf/hyperparameters.h"

namespace kbit {
namespace {

constexpr auto kDecoderGgufNames = std::to_array<GgufName>({
    {ModuleName::embedding, "token_embd.weight"},
    {ModuleName::position_embedding, "position_embd.weight"},
    {LayerSpec::kOutputScale, "blk.{}.layer_output_scale.weight"},
    {ModuleName::final_norm, "output_norm.weight"},
    {ModuleName::head, "output.weight"},
});

/// Gives each part of the module a tensor, unless it joins the stack of an earlier expert.
void add_unnamed_tensors(const ModulePlan& module, GgufLayer& layer) {
  const bool is_fused = module.parts.size() > 1 && layer.architecture.keeps_fused;
  std::int64_t first_row = 0;
  for (const ModuleSpec& part : std::span(module.parts).first(is_fused ? 1 : module.parts.size())) {
    GgufTensor* tensor = layer.find(part.id.name);
    if (tensor == nullptr) {
      tensor = &layer.tensors.emplace_back(GgufTensor{
          .spec = is_fused ? module.spec : part, .is_fused = is_fused, .first_row = first_row});
      tensor->spec.has_bias = module.spec.has_bias;
      if (part.kind == ModuleKind::norm)
        tensor->offset = layer.decoder.norm.weight_offset_of(part.id.name);
      tensor->normalize_rows =
          part.id.name == ModuleName::head && layer.decoder.head.normalize_rows;
    }
    tensor->sources.push_back(module.spec.id);
    first_row += part.rows;
  }
}

void map_layer_blocks(GgufLayer& layer) {
  std::vector<GgufRole> roles;
  for (const AnyBlockSpec& block : layer.decoder.layers[layer.index].blocks) {
    const GgufRole role = map_block_to_gguf(block, layer);
    if (role != GgufRole::other) roles.push_back(role);
  }
  if (layer.architecture.one_block_a_layer
          ? roles.size() == 1
          : roles == std::vector{GgufRole::token_mixer, GgufRole::mlp}) {
    return;
  }
  throw error(
      "layer {} is not attention followed by an MLP, or other blocks that llama.cpp's {} "
      "architecture runs in their place",
      layer.index, layer.architecture.name)
      .cure("{}", kMergeInstead);
}

bool omits_head(const LoadPlan& plan, const GgufArchitecture& architecture) {
  using Head = GgufArchitecture::Head;
  architecture.require(architecture.head != Head::tied || plan.saves_tied(),
                       "a head that differs from the embedding");
  return plan.saves_tied() && !plan.spec.head.normalize_rows && architecture.head != Head::own;
}

}  // namespace

bool all_but_every_nth(const std::vector<bool>& flags, std::int64_t period) {
  for (std::int64_t i = 0; i < std::ssize(flags); ++i) {
    if (flags[i] != ((i + 1) % period != 0)) return false;
  }
  return true;
}

GgufLayout::GgufLayout(const LoadPlan& plan, Use use)
    : architecture(GgufArchitecture::of(*plan.family, plan.spec)),
      spec(plan.spec),
      keys(architecture) {
  GgufKeys block_keys(architecture);
  const std::span<const ModulePlan> modules =
      std::span(plan.modules).first(plan.modules.size() - (omits_head(plan, architecture) ? 1 : 0));
  for (auto module = modules.begin(); module != modules.end();) {
    GgufLayer layer{architecture, spec, block_keys, module->spec.id.layer};
    for (; module != modules.end() && module->spec.id.layer == layer.index; ++module)
      add_unnamed_tensors(*module, layer);
    if (layer.index >= 0) {
      map_layer_blocks(layer);
      layers.push_back(layer.shape);
    }
    layer.name(kDecoderGgufNames);
    layer.name(architecture.names);
    for (GgufTensor& tensor : layer.tensors) {
      if (tensor.name.empty())
        architecture.require(false, "the module " + plan.module_with(tensor.sources.front()).name);
      tensors.push_back(std::move(tensor));
    }
  }
  if (use == Use::writing) add_hyperparameters(*this, block_keys);
  if (architecture.finish != nullptr) architecture.finish(*this);
}

const GgufHeads& GgufLayout::main_heads() const {
  const auto rank = [](const GgufLayerShape& layer) {
    return std::pair(!layer.attention, layer.window() != 0);
  };
  return *std::ranges::min_element(layers, {}, rank)->attention;
}

int GgufLayout::window() const {
  return std::ranges::max_element(layers, {}, &GgufLayerShape::window)->window();
}

std::vector<bool> GgufLayout::sliding_layers() const {
  std::vector<bool> slides;
  slides.reserve(layers.size());
  for (const GgufLayerShape& layer : layers) slides.push_back(layer.window() != 0);
  return slides;
}

int GgufLayout::exact_context() const {
  const int context = std::min(spec.max_positions, spec.switch_length().value_or(INT_MAX));
  return !architecture.has_windows() && window() != 0 ? std::min(context, window()) : context;
}

void GgufLayout::describe(int context, gguf::Metadata& metadata) const {
  GgufKeys all(architecture);
  all.add_size("vocab_size", spec.vocab_size);
  all.add_size("context_length", context);
  all.add(keys);
  all.write_to(metadata);
}

std::vector<std::string> GgufLayout::warnings(int context) const {
  std::vector<std::string> found;
  if (!architecture.has_windows() && window() != 0 && window() < context) {
    found.push_back(fmt::format(
        "llama.cpp's {} architecture has no sliding window, so answers differ past {} tokens",
        architecture.name, window()));
  }
  if (const std::optional<int> length = spec.switch_length(); length && *length < context) {
    found.push_back(fmt::format(
        "llama.cpp picks longrope's factors by the size of its context, not of the text, so short "
        "texts get the same answers only in a context of at most {} tokens",
        *length));
  }
  if (keys.contains("rope.scaling.yarn_truncate")) {
    found.emplace_back(
        "llama.cpp runs YaRN as if truncate were on, as it does in every GGUF file of this model, "
        "so its answers differ slightly, and more in long texts");
  }
  const int period = architecture.window_period;
  if (period != 0 && !all_but_every_nth(sliding_layers(), period)) {
    found.push_back(fmt::format(
        "Ollama gives full attention to one layer in {}, whatever layer_types says, so its answers "
        "differ; llama.cpp's do not",
        period));
  }
  if (keys.contains("attention.recurrent_layers")) {
    found.emplace_back(
        "Ollama expects full attention at a regular interval, whatever layer_types says, so it "
        "cannot run the model; llama.cpp can");
  }
  if (architecture.ollama_lacks_yarn && !spec.ropes.empty() && spec.ropes.front().magnitude != 1) {
    found.emplace_back(
        "Ollama leaves out YaRN's attention_factor for this architecture, so its answers differ; "
        "llama.cpp's do not");
  }
  return found;
}

}  // namespace kbit
