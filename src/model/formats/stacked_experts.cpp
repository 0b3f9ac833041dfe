#include "model/formats/stacked_experts.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

namespace kbit {
namespace {

std::vector<std::int64_t> stack_shape(const ExpertFormat& format, const ModuleSpec& first) {
  const std::int64_t outputs = first.group_size * first.rows;
  if (format.transposed) return {first.experts, first.cols, outputs};
  return {first.experts, outputs, first.cols};
}

/// Replaces the stack `name` by its pieces. Their names start with `block` and end with `suffix`.
void split_stack(TensorIndex& tensors, const Family& family, const ModuleSpec& first,
                 const std::string& name, const std::vector<std::int64_t>& shape,
                 std::string_view block, std::string_view suffix) {
  StoredTensor view = TensorClaims(tensors).claim_weight(name, shape);
  tensors.erase(name);
  const size_t size = view.bytes.size() / first.experts / first.group_size;
  const std::byte* next = view.bytes.data();
  view.shape.erase(view.shape.begin());
  view.shape[0] /= first.group_size;
  for (ModuleId id = first.id; id.expert < first.experts; ++id.expert) {
    for (int part = 0; part < first.group_size; ++part) {
      view.bytes = {std::exchange(next, next + size), size};
      std::string path = family.name_of(id.sibling(part));
      tensors[path.replace(0, moe_block_path(path).size(), block).append(suffix)] = view;
    }
  }
}

void write_rows(CheckpointWriter& writer, WeightSource& source) {
  source.for_each_band(1, [&](std::int64_t, const HostMatrix& band) {
    writer.write({band.data, band.row(band.rows)});
  });
}

}  // namespace

std::optional<TensorIndex> unstack_experts(const TensorIndex& tensors, const Family& family,
                                           const DecoderSpec& spec) {
  std::optional<TensorIndex> result;
  const auto changed = [&]() -> TensorIndex& { return result ? *result : result.emplace(tensors); };
  for (const ModuleSpec& first : modules_of(spec)) {
    if (first.is_router && !family.experts.router_suffix.empty()) {
      const std::string path = family.name_of(first.id);
      for (const char* part : {".weight", ".bias"}) {
        const std::string name = path + std::string(family.experts.router_suffix) + part;
        if (tensors.contains(name))
          changed().emplace(path + part, changed().extract(name).mapped());
      }
    }
    if (first.id.expert != 0 || first.group_index != 0) continue;
    // The matrices of a group would not be contiguous in a transposed stack.
    KBIT_CHECK(!family.experts.transposed || first.group_size == 1);
    std::vector<std::string> paths = family.aliases_of(family.name_of(first.id));
    paths.push_back(family.name_of(first.id));
    for (const std::string& path : paths) {
      std::string name = family.experts.stored_stack(first, path);
      if (!tensors.contains(name)) name = stack_path(first, path);
      if (!tensors.contains(name)) continue;
      const std::string_view block = moe_block_path(path);
      split_stack(changed(), family, first, name, stack_shape(family.experts, first), block,
                  ".weight");
      if (!first.has_bias) continue;
      split_stack(changed(), family, first, name + "_bias",
                  {first.experts, first.group_size * first.rows}, block, ".bias");
    }
  }
  return result;
}

std::vector<ExpertStack> stacks_to_save(const LoadPlan& plan) {
  if (!plan.family->experts.saves_stacked) return {};
  std::map<ModuleId, ExpertStack> by_first_module;
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.experts == 0) continue;
    const ModuleId first = module.spec.id.sibling(-module.spec.group_index);
    by_first_module[{first.name, first.layer}].push_back(&module);
  }
  std::vector<ExpertStack> stacks;
  for (auto& entry : by_first_module) {
    const ModulePlan& first = *entry.second.front();
    const auto fits = [&](const ModulePlan* module) {
      return !is_quantized(module->storage) && module->dtype == first.dtype &&
             module->bias_dtype == first.bias_dtype;
    };
    if (std::ranges::all_of(entry.second, fits)) stacks.push_back(std::move(entry.second));
  }
  return stacks;
}

void write_stack(CheckpointWriter& writer, const ExpertFormat& format, const ExpertStack& stack,
                 ModuleReader& reader) {
  const ModulePlan& first = *stack.front();
  const ModuleSpec& spec = first.spec;
  const std::string name = format.stored_stack(spec, first.name);
  writer.begin({name, first.dtype, stack_shape(format, spec)});
  for (const ModulePlan* module : stack) {
    if (module->transposed == format.transposed) {
      write_rows(writer, *reader.stored_weight(*module));
    } else {
      TransposedSource transposed(reader.stored_weight(*module));
      write_rows(writer, transposed);
    }
  }
  if (!spec.has_bias) return;
  writer.begin({name + "_bias", first.bias_dtype, {spec.experts, spec.group_size * spec.rows}});
  for (const ModulePlan* module : stack) write_rows(writer, *reader.bias(*module));
}

}  // namespace kbit
