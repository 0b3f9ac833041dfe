#include "model/adapter/fingerprint.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/random.h"
#include "model/digest.h"
#include "model/loading/sources.h"

namespace kbit {
namespace {

std::string hash_of_norms(const LoadPlan& plan, bool is_merged) {
  std::uint64_t hash = is_merged ? 1 : 0;
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.kind != ModuleKind::norm) continue;
    // In bfloat16, a copy in a wider type is the same.
    StoredSource source(*module.weight, DType::float32, 1, module.spec.cols);
    for (const float value : read_all(source)) hash = mix_bits(hash + to_bfloat16(value).bits);
  }
  return fmt::format("{:016x}", hash);
}

std::string hash_of_matrices(const LoadPlan& plan) {
  constexpr size_t kSample = 512;
  std::uint64_t hash = 0;
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.kind == ModuleKind::norm) continue;
    const StoredTensor& tensor = *module.stored_tensor();
    const size_t size = module.quantized ? 1 : size_of(tensor.dtype);
    const size_t elements = tensor.bytes.size() / size;
    const size_t count = std::min(kSample, elements);
    const auto bytes = tensor.bytes.subspan((elements - count) / 2 * size, count * size);
    std::vector<BFloat16> rounded(module.quantized ? 0 : count);
    if (!module.quantized)
      convert(bytes.data(), tensor.dtype, rounded.data(), DType::bfloat16, count);
    hash = mixed_with(hash, module.quantized ? bytes : std::as_bytes(std::span(rounded)));
    tensor.file->release(bytes);
  }
  return fmt::format("{:016x}", hash);
}

/// A hash of the storage formats. Two checkpoints of one model have the same hash of matrices if
/// this agrees.
std::string storage_of_files(const LoadPlan& plan) {
  std::uint64_t hash = 0;
  const auto add = [&](std::string_view name) {
    hash = mixed_with(hash, std::as_bytes(std::span(name)));
  };
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.kind == ModuleKind::norm) continue;
    if (module.quantized) {
      const StoredType& type = module.quantized->type();
      const int group_size =
          type.storage == Storage::other ? type.scheme.group_size : type.block_size;
      add(fmt::format("{} {} {} {} {}", type.name, group_size, type.nested,
                      name_of(type.dtype.value_or(DType::float16)), name_of(module.method)));
    } else {
      add(module.weight->dtype == DType::float16 ? "float16" : "float");
    }
  }
  return fmt::format("{:016x}", hash);
}

std::vector<float> start_of_first_row(const ModulePlan& module) {
  std::vector<float> values(module.spec.cols);
  if (module.weight && module.weight->gathered) {
    const std::int64_t step = module.transposed ? module.spec.rows : 1;
    std::vector<float> rows(values.size() * step);
    module.weight->gathered->read({0, module.transposed ? module.spec.cols : 1}, rows.data());
    for (size_t i = 0; i < values.size(); ++i) values[i] = rows[i * step];
  } else if (!module.quantized) {
    const StoredTensor& tensor = *module.weight;
    const size_t size = size_of(tensor.dtype);
    const size_t step = size * (module.transposed ? module.spec.rows : 1);
    for (size_t i = 0; i < values.size(); ++i)
      convert(&tensor.bytes[i * step], tensor.dtype, &values[i], DType::float32, 1);
    tensor.file->release(tensor.bytes.first((values.size() - 1) * step + size));
  } else {
    module.quantized->dequantize({0, 1}, values.data());
    module.quantized->page_out({0, module.spec.rows});
  }
  values.resize(std::min<size_t>(values.size(), 64));
  return values;
}

std::string signs_of(const LoadPlan& plan) {
  constexpr size_t kMatrices = 8;
  std::vector<const ModulePlan*> matrices;
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.kind == ModuleKind::linear && module.spec.id.layer >= 0)
      matrices.push_back(&module);
  }
  std::string signs;
  const size_t count = std::min(kMatrices, matrices.size());
  for (size_t i = 0; i < count; ++i) {
    for (const float value : start_of_first_row(*matrices[i * matrices.size() / count]))
      signs += value > 0 ? '+' : (value < 0 ? '-' : '0');
  }
  return signs;
}

/// Unrelated weights differ in half of their signs. Calibration changes a few in a hundred.
bool have_unrelated_signs(std::string_view a, std::string_view b) {
  int compared = 0;
  int opposite = 0;
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    if (a[i] == '0' || b[i] == '0') continue;
    ++compared;
    opposite += a[i] != b[i] ? 1 : 0;
  }
  return 5 * opposite > compared;
}

void drop_bookkeeping(Json& config) {
  for (auto item = config.begin(); item != config.end();) {
    const std::string& key = item.key();
    if (key.starts_with('_') || key.starts_with("kbit_") || key.ends_with("dtype") ||
        key == "quantization_config" || key == "transformers_version" || key == "auto_map" ||
        (item->is_string() && item->get_ref<const std::string&>().find('/') != std::string::npos)) {
      item = config.erase(item);
      continue;
    }
    if (item->is_object()) drop_bookkeeping(*item);
    ++item;
  }
}

/// The parts of a config that affect the results. Empty if it describes no supported model.
std::optional<DecoderSpec> network_of(const Json& config, const Repository& repository) {
  try {
    DecoderSpec spec = Architecture(Config(config, "config.json"), &repository).spec;
    // The tensors' shapes already check the vocabulary size, and the other two change no result.
    spec.vocab_size = spec.max_positions = 0;
    spec.head.tied = false;
    return spec;
  } catch (const Error&) {
    return {};
  }
}

/// Releases of transformers write different keys for one network, so the networks are compared
/// first.
std::vector<std::string> config_changes(const Json& before, const Json& now,
                                        const Repository& repository) {
  const std::optional<DecoderSpec> network = network_of(before, repository);
  if (!network || network == network_of(now, repository)) return {};
  const Json values_before = before.flatten();
  const Json values_now = now.flatten();
  std::set<std::string> keys;
  for (const Json* values : {&values_before, &values_now}) {
    for (const auto& item : values->items()) keys.insert(item.key());
  }
  std::vector<std::string> changes;
  for (const std::string& key : keys) {
    const Json was = values_before.value(key, Json());
    const Json is = values_now.value(key, Json());
    if (was == is) continue;
    changes.push_back(
        fmt::format("{} was {:.40} and is now {:.40}", key.substr(1), was.dump(), is.dump()));
  }
  constexpr size_t kMaxNamed = 8;
  changes.resize(std::min(changes.size(), kMaxNamed));
  return changes;
}

}  // namespace

Fingerprint Fingerprint::of(const Config& config, const Architecture& architecture, LoadPlan plan,
                            bool is_resized) {
  Json keys = config.json();
  drop_bookkeeping(keys);
  Fingerprint result{.config = keys.dump(), .merged_adapters = architecture.merged_adapters};
  if (plan.modules.front().stored_tensor() == nullptr) return result;
  plan.require_unchanged_files();
  if (is_resized || plan.modules.back().is_placeholder) plan.modules.pop_back();
  if (is_resized) plan.modules.erase(plan.modules.begin());
  result.norms = hash_of_norms(plan, !architecture.merged_adapters.empty());
  result.matrices = hash_of_matrices(plan);
  result.storage = storage_of_files(plan);
  result.signs = signs_of(plan);
  return result;
}

Fingerprint Fingerprint::read(const Config& file) {
  const Config base = file.section("base");
  const auto text = [&](const char* key) { return base.get<std::string>(key).value_or(""); };
  return {.norms = file.get<std::string>("base_fingerprint").value_or(""),
          .config = base.has("config") ? base.section("config").json().dump() : "",
          .matrices = text("matrices"),
          .storage = text("storage"),
          .signs = text("signs"),
          .merged_adapters = base.list<std::string>("merged_adapters")};
}

void Fingerprint::add_to(Json& file) const {
  file["base_fingerprint"] = norms.empty() ? Json() : Json(norms);
  if (config.empty()) return;
  file["base"] = {{"matrices", matrices},
                  {"storage", storage},
                  {"signs", signs},
                  {"merged_adapters", merged_adapters},
                  {"config", Json::parse(config)}};
}

std::vector<std::string> Fingerprint::changes_in(const Fingerprint& in_use,
                                                 const Repository& repository) const {
  std::vector<std::string> changes;
  if (!config.empty()) {
    changes = config_changes(Json::parse(config), Json::parse(in_use.config), repository);
    if (merged_adapters != in_use.merged_adapters) {
      changes.emplace_back("it has other weights, since other adapters are merged into it");
      return changes;
    }
  }
  if (norms.empty() || in_use.norms.empty()) return changes;
  if (norms != in_use.norms || (storage == in_use.storage && matrices != in_use.matrices) ||
      have_unrelated_signs(signs, in_use.signs)) {
    changes.emplace_back("it has other weights");
  }
  return changes;
}

}  // namespace kbit
