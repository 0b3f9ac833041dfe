#include "model/formats/stacked_experts.h"

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <utility>

namespace kbit {
namespace {

std::vector<std::int64_t> stack_shape(const ExpertFormat& format, const ModuleSpec& first) {
  const std::int64_t outputs = first.group_size * first.rows;
  if (format.transposed) return {first.experts, first.cols, outputs};
  return {first.experts, outputs, first.cols};
}

/// A stack that a checkpoint has.
struct FoundStack {
  /// The first of its modules.
  ModuleSpec first;
  std::string name;
  /// The path of its MoE block in the checkpoint.
  std::string block;
};

/// The stacks for which there is a tensor with the stack's name and `suffix`.
std::vector<FoundStack> find_stacks(const TensorIndex& tensors, const Family& family,
                                    std::span<const ModuleSpec> modules, std::string_view suffix) {
  const auto has = [&](std::string name) { return tensors.contains(name.append(suffix)); };
  std::vector<FoundStack> stacks;
  for (const ModuleSpec& first : modules) {
    if (first.id.expert != 0 || first.group_index != 0) continue;
    // The matrices of a group would not be contiguous in a transposed stack.
    KBIT_CHECK(!family.experts.transposed || first.group_size == 1);
    std::vector<std::string> paths = family.aliases_of(family.name_of(first.id));
    paths.push_back(family.name_of(first.id));
    for (const std::string& path : paths) {
      std::string name = family.experts.stored_stack(first, path);
      if (!has(name)) name = stack_path(first, path);
      if (!has(name)) continue;
      stacks.push_back({first, name, std::string(moe_block_path(path))});
      break;
    }
  }
  return stacks;
}

/// Replaces the tensor `view` of a stack by a piece for each module, whose name ends with `suffix`.
/// An expert's part is cut into `pieces`. If that is 1, the modules of its group share it.
void split_stack(TensorIndex& tensors, const Family& family, const FoundStack& stack,
                 StoredTensor view, int pieces, std::string_view suffix) {
  const ModuleSpec& first = stack.first;
  tensors.erase(view.name);
  const std::span<const std::byte> bytes = view.bytes;
  const size_t size = bytes.size() / first.experts / pieces;
  view.shape.erase(view.shape.begin());
  if (pieces > 1) view.shape[0] /= pieces;
  for (ModuleId id = first.id; id.expert < first.experts; ++id.expert) {
    for (int part = 0; part < first.group_size; ++part) {
      view.bytes = bytes.subspan((id.expert * pieces + part % pieces) * size, size);
      std::string path = family.name_of(id.sibling(part));
      tensors[path.replace(0, moe_block_path(path).size(), stack.block).append(suffix)] = view;
    }
  }
}

void split_biases(TensorIndex& tensors, const Family& family, const FoundStack& stack) {
  const ModuleSpec& first = stack.first;
  if (!first.has_bias) return;
  split_stack(tensors, family, stack,
              TensorClaims(tensors).claim_weight(stack.name + "_bias",
                                                 {first.experts, first.group_size * first.rows}),
              first.group_size, ".bias");
}

/// Gives a tensor of any type, whose shape starts with `leading`.
StoredTensor tensor_of_stack(const TensorIndex& tensors, const std::string& name,
                             const std::vector<std::int64_t>& leading) {
  TensorClaims claims(tensors);
  const StoredTensor& tensor = claims.claim(name);
  std::vector<std::int64_t> shape = tensor.shape;
  shape.resize(std::max(shape.size(), leading.size()));
  std::ranges::copy(leading, shape.begin());
  return claims.claim(name, tensor.dtype, shape);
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
  const std::vector<ModuleSpec> modules = modules_of(spec);
  for (const ModuleSpec& module : modules) {
    if (!module.is_router || family.experts.router_suffix.empty()) continue;
    const std::string path = family.name_of(module.id);
    for (const char* part : {".weight", ".bias"}) {
      const std::string name = path + std::string(family.experts.router_suffix) + part;
      if (tensors.contains(name)) changed().emplace(path + part, changed().extract(name).mapped());
    }
  }
  for (const FoundStack& stack : find_stacks(tensors, family, modules, "")) {
    TensorIndex& index = changed();
    split_stack(
        index, family, stack,
        TensorClaims(index).claim_weight(stack.name, stack_shape(family.experts, stack.first)),
        stack.first.group_size, ".weight");
    split_biases(index, family, stack);
  }
  return result;
}

void unstack_quantized_experts(TensorIndex& tensors, const Family& family, const DecoderSpec& spec,
                               const QuantizedStack& form) {
  for (const FoundStack& stack :
       find_stacks(tensors, family, modules_of(spec), form.scales.of_stack)) {
    if (family.experts.transposed && !form.is_never_transposed) {
      throw error("the experts in {} are both quantized and transposed, which is not supported",
                  stack.name)
          .cure("use the model that this one was made from");
    }
    const ModuleSpec& first = stack.first;
    split_stack(tensors, family, stack,
                tensor_of_stack(tensors, stack.name + std::string(form.codes.of_stack),
                                {first.experts, first.group_size * first.rows}),
                first.group_size, form.codes.of_module);
    split_stack(
        tensors, family, stack,
        tensor_of_stack(tensors, stack.name + std::string(form.scales.of_stack), {first.experts}),
        1, form.scales.of_module);
    split_biases(tensors, family, stack);
  }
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
