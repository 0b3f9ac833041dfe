#include "model/formats/saver.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/progress.h"
#include "model/families/families.h"
#include "model/formats/compressed_tensors_writer.h"
#include "model/formats/stacked_experts.h"

namespace kbit {
namespace {

void save_tensor(CheckpointWriter& writer, const std::string& name, WeightSource& source,
                 const std::vector<std::int64_t>& shape) {
  writer.begin({name, source.dtype(), shape});
  source.for_each_band(1, [&](std::int64_t, const HostMatrix& band) {
    writer.write({band.data, band.row(band.rows)});
  });
}

Error infinite_weights_error(const ModulePlan& module) {
  return error("{} has weights that are infinite or NaN{}", module.name,
               module.storage == Storage::int8 ? " in float16, which int8 passes through" : "")
      .cure("check the checkpoint and --dtype, or list the module in --skip-modules");
}

void require_finite(const std::vector<float>& scales, const ModulePlan& module) {
  if (!std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale); }))
    throw infinite_weights_error(module);
}

void save_module(CheckpointWriter& writer, const ModulePlan& module, ModuleReader& reader,
                 DType quant_storage) {
  if (is_four_bit(module.storage)) {
    const FourBitModule& quantized = reader.four_bits(module);
    require_finite(quantized.matrix.scales, module);
    write_quantized(writer, module.name, quantized, module.dtype, quant_storage);
  } else if (module.storage == Storage::int8) {
    const quant::Int8Matrix& quantized = reader.int8(module);
    require_finite(quantized.scales, module);
    write_quantized(writer, module.name, quantized);
  } else if (is_symmetric(module.storage)) {
    if (!write_compressed(writer, module, *reader.quantized(module)))
      throw infinite_weights_error(module);
  } else if (module.spec.experts > 0) {
    // An expert that is saved by itself is never transposed, even if its stack was.
    save_tensor(writer, module.weight_name(), *reader.weight(module),
                {module.spec.rows, module.spec.cols});
  } else {
    save_tensor(writer, module.weight_name(), *reader.stored_weight(module), module.stored_shape());
  }
  if (module.spec.has_bias)
    save_tensor(writer, module.name + ".bias", *reader.bias(module), {module.spec.biases()});
}

/// Copies in pieces, so that a large tensor is never resident as a whole.
void copy_tensor(CheckpointWriter& writer, const StoredTensor& tensor) {
  constexpr size_t kPieceBytes = size_t{16} << 20;
  writer.begin({tensor.name, tensor.dtype, tensor.shape});
  for (size_t first = 0; first < tensor.bytes.size(); first += kPieceBytes) {
    const auto piece =
        tensor.bytes.subspan(first, std::min(kPieceBytes, tensor.bytes.size() - first));
    writer.write(piece);
    tensor.file->release(piece);
  }
}

Json bitsandbytes_config(const LoadPlan& plan) {
  // transformers has nothing like `--compute-dtype auto`, and does best in the weights' own dtype.
  const DType compute =
      plan.compute == Compute::fast ? plan.dtype.value : operand_type(plan.compute);
  QuantConfig config{.quantization = plan.quantization,
                     .compute_dtype = std::string(name_of(compute))};
  // Full paths match the same modules in every release of transformers.
  std::vector<std::string>& skipped = config.skip_modules.emplace();
  for (const std::string& path : plan.unquantized_paths()) {
    skipped.push_back(path);
    // transformers can also load a wrapper's text model alone, as a causal LM.
    if (std::string alone = plan.family->without_wrapper(path); alone != path)
      skipped.push_back(std::move(alone));
  }
  config.keep_in_fp32 = plan.names_kept_in_fp32();
  for (const auto& [part, tensors] : plan.towers) {
    // Releases of transformers differ in whether a tower is inside `model`.
    if (!plan.has_quantized_modules(tensors))
      skipped.insert(skipped.end(), {part, "model." + part});
  }
  if (!plan.mtp.empty()) skipped.push_back(plan.family->mtp_path(plan.spec));
  return to_json(config);
}

}  // namespace

std::uint64_t save_weights(const LoadPlan& plan, ModuleReader& reader, const fs::path& folder,
                           std::uint64_t max_shard_bytes) {
  size_t header_room = 0;
  std::uint64_t total = 0;
  std::uint64_t work = 0;
  // Copying takes no time compared with quantizing.
  const auto work_of = [&](const ModulePlan& module) {
    return plan.quantization && !is_quantized(module.storage) ? 0 : plan.saved_bytes(module);
  };
  for (const ModulePlan& module : plan.modules) {
    header_room += module_header_bytes(module.name);
    total += plan.saved_bytes(module);
    work += work_of(module);
  }
  const std::vector<const StoredTensor*> copied = plan.copied_tensors();
  for (const StoredTensor* tensor : copied) {
    header_room += CheckpointWriter::header_bytes_for(tensor->name);
    total += tensor->bytes.size();
  }
  // Every shard is padded to the room for its header. Thousands of experts need so much that each
  // shard gets only its part.
  constexpr size_t kUndividedRoom = 4 << 20;
  const std::uint64_t whole_shards = std::max<std::uint64_t>(1, total / max_shard_bytes);
  header_room = std::max<size_t>(std::min(header_room, kUndividedRoom), header_room / whole_shards);
  require_room(folder, total);
  CheckpointWriter writer(folder, max_shard_bytes, header_room);
  Progress progress(plan.quantization ? "quantizing" : "merging", work, Progress::Unit::bytes);
  const std::vector<ExpertStack> stacks = stacks_to_save(plan);
  std::map<const ModulePlan*, const ExpertStack*> stack_of;
  for (const ExpertStack& stack : stacks) {
    for (const ModulePlan* module : stack) stack_of[module] = &stack;
  }
  for (const ModulePlan& module : plan.modules) {
    const std::uint64_t bytes = plan.saved_bytes(module);
    if (bytes == 0) continue;
    if (const auto found = stack_of.find(&module); found != stack_of.end()) {
      const ExpertStack& stack = *found->second;
      if (stack.front() == &module) write_stack(writer, plan.family->experts, stack, reader);
      progress.advance(work_of(module));
      continue;
    }
    // Older releases of transformers want a module's tensors in one shard.
    constexpr std::uint64_t kQuantStateBytes = 1400;
    writer.keep_together(bytes + (is_quantized(module.storage) ? kQuantStateBytes : 0));
    save_module(writer, module, reader, plan.quantization.value_or(Quantization()).quant_storage);
    progress.advance(work_of(module));
  }
  for (const StoredTensor* tensor : copied) copy_tensor(writer, *tensor);
  plan.require_unchanged_files();
  return writer.commit();
}

void save_config(const LoadPlan& plan, const Config& original, const fs::path& folder) {
  Json json = original.json();
  // Releases of transformers differ in which key they read.
  json["dtype"] = name_of(plan.dtype.value);
  if (json.contains("torch_dtype")) json["torch_dtype"] = json["dtype"];
  json["tie_word_embeddings"] = plan.saves_tied();
  // Where this older key is present, transformers lets it overrule the other.
  if (json.contains("tie_embedding")) json["tie_embedding"] = plan.saves_tied();
  if (Json& text = plan.family->text_config(json); &text != &json) {
    text["tie_word_embeddings"] = plan.saves_tied();
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (text.contains(key)) text[key] = name_of(plan.dtype.value);
    }
  }
  json.erase(kQuantMethodKey);
  json.erase(kNewHeadKey);
  for (const char* key : kQuantizationKeys) {
    if (Json& text = plan.family->text_config(json); &text != &json) text.erase(key);
  }
  json.erase(kQuantizationKeys.back());
  if (plan.quantization) {
    json["quantization_config"] = is_symmetric(plan.quantization->storage)
                                      ? compressed_tensors_config(plan)
                                      : bitsandbytes_config(plan);
    const QuantMethod method = plan.quantization->method;
    if (method != QuantMethod::plain) json[kQuantMethodKey] = name_of(method);
  } else {
    json.erase("quantization_config");
  }
  write_json_file(folder / "config.json", json);
}

}  // namespace kbit
