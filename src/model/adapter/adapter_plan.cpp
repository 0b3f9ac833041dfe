#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "base/message.h"
#include "base/strings.h"
#include "model/adapter/gguf_lora.h"
#include "model/adapter/matching.h"
#include "model/adapter/peft_adapter.h"
#include "model/adapter/saved_head.h"
#include "model/adapter/targets.h"
#include "model/adapter/token_rows.h"

namespace kbit {
namespace {

using TensorKind = AdapterTensor::Kind;

bool is_adapted(const Site& site, const TargetRules& rules) {
  if (site.spec.kind == ModuleKind::norm) return false;
  if (site.parameter.empty()) return rules.targets_module(site.path);
  return rules.targets_parameter(site.parameter) && !rules.saves(site.path);
}

void add_lora(AdapterPlan& plan, const Site& site, const TargetRules& rules) {
  const LoraConfig& config = plan.config;
  if (site.experts > 0 && (config.use_dora || config.lora_bias)) {
    throw error("{} is on, and PEFT's files have no place for it on the experts in {}",
                config.use_dora ? "use_dora" : "lora_bias", site.path)
        .cure("turn it off, or target only the attention's modules");
  }
  if (site.spec.stays_on_host && config.use_dora) {
    throw error("use_dora is on, which is not supported for {}", site.path)
        .cure("turn it off, or leave that module out of the targets");
  }
  // Two stacks share a module, and the wrapper of the second goes around that of the first.
  const bool is_inner = site.experts > 0 && !site.parameter.ends_with(".down_proj") &&
                        rules.targets_parameter(site.path + ".down_proj");
  const int rank = rules.rank(site.key());
  const float scale = rules.scale(site.key());
  const auto add = [&](TensorKind kind) {
    plan.tensors.emplace_back(site, kind, rank, is_inner ? "base_layer" : "").scale = scale;
  };
  add(TensorKind::a);
  add(TensorKind::b);
  if (config.lora_bias && site.spec.kind == ModuleKind::linear) add(TensorKind::b_bias);
  if (config.use_dora) add(TensorKind::magnitude);
}

/// Lists the tensors that the config asks for. Returns the rank and alpha patterns that match
/// nothing.
std::vector<std::string> list_tensors(AdapterPlan& plan, const std::vector<Site>& sites,
                                      const LoadPlan& model) {
  const TargetRules rules(plan.config);
  const TrainedBiases biases = plan.config.bias;
  for (const ModulePlan& module : model.modules) {
    if (module.spec.is_matrix() || module.spec.kind == ModuleKind::norm ||
        !rules.saves(module.path))
      continue;
    throw error("modules_to_save takes in {}, which kbit cannot train or replace", module.path)
        .cure("list only linear layers, embeddings and norms");
  }
  std::vector<std::string> keys;
  for (const Site& site : sites) {
    const bool adapted = is_adapted(site, rules);
    const bool saved = rules.saves(site.path);
    if (saved && site.experts > 0) {
      throw error("modules_to_save takes in the experts {}, which is not supported", site.path)
          .cure("name them as targets instead");
    }
    if ((adapted || saved) && site.spec.id.name == ModuleName::head &&
        model.spec.head.normalize_rows) {
      throw error("{} normalizes its rows in this model, so an adapter cannot change it", site.path)
          .cure("leave it out of the targets and of modules_to_save");
    }
    if (adapted && site.spec.id.name == ModuleName::embedding && model.spec.normalizes_embeddings) {
      throw error("{} normalizes its rows in this model, so LoRA cannot change it", site.path)
          .cure("list it in modules_to_save instead of the targets");
    }
    if (adapted) {
      add_lora(plan, site, rules);
      keys.push_back(site.key());
      plan.config.fan_in_fan_out = plan.config.fan_in_fan_out || site.transposed;
    }
    if (saved) plan.tensors.emplace_back(site, TensorKind::weight);
    if (site.experts > 0 && site.spec.has_bias && biases == TrainedBiases::all) {
      throw error(
          "the adapter's bias is 'all', which takes in the biases of the experts {}, and that is "
          "not supported",
          site.path)
          .cure("use an adapter whose bias is 'none' or 'lora_only'");
    }
    if (site.spec.has_bias && site.experts == 0 &&
        (saved || biases == TrainedBiases::all || (adapted && biases != TrainedBiases::none))) {
      plan.tensors.emplace_back(site, TensorKind::bias, 0, adapted ? "base_layer" : "");
    }
  }
  list_token_rows(plan, sites, model);
  return rules.unmatched_patterns(keys);
}

void check_settings(const LoraSettings& settings) {
  const auto check_rank = [](std::string_view what, int rank) {
    if (rank < 1 || rank > LoraConfig::kMaxRank)
      throw error("{} is {}", what, rank).cure("choose one from 1 to {}", LoraConfig::kMaxRank);
  };
  const auto check_alpha = [](std::string_view what, float alpha) {
    if (!std::isfinite(2 * alpha) || alpha <= 0)
      throw error("{} is {}", what, alpha).cure("choose a number above zero");
  };
  check_rank(spell_options("--lora-r"), settings.r);
  check_alpha(spell_options("--lora-alpha"), settings.alpha);
  for (const auto& [key, rank] : settings.rank_pattern) check_rank("the rank for " + key, rank);
  for (const auto& [key, alpha] : settings.alpha_pattern) check_alpha("alpha for " + key, alpha);
  if (!(settings.dropout >= 0 && settings.dropout < 1))
    throw error("--lora-dropout is {}", settings.dropout).cure("choose one from 0 to below 1");
  if (settings.target_modules.empty())
    throw error("--lora-target-modules is empty").cure("name some modules, or all-linear");
  if (settings.target_modules.size() > 1 &&
      std::ranges::count(settings.target_modules, "all-linear") > 0) {
    throw error(
        "--lora-target-modules has other names beside all-linear, which PEFT takes only alone")
        .cure("name every module, or give the others to --lora-modules-to-save");
  }
}

LoraConfig config_from(const LoraSettings& settings, const Family& family) {
  LoraConfig config{.r = settings.r,
                    .alpha = settings.alpha,
                    .dropout = settings.dropout,
                    .use_rslora = settings.use_rslora,
                    .use_dora = settings.use_dora,
                    .target_modules = {settings.target_modules},
                    .rank_pattern = settings.rank_pattern,
                    .alpha_pattern = settings.alpha_pattern,
                    .modules_to_save = settings.modules_to_save};
  config.target_parameters = settings.target_parameters;
  const std::string& first = settings.target_modules.front();
  if (settings.target_modules.size() == 1 && first.find_first_of(R"(-*+?|([\^$)") != first.npos)
    config.target_modules = {.regex = first};
  // Without names, PEFT's default targets for the family apply.
  if (settings.target_modules.size() == 1 && first == "default") config.target_modules = {};
  // PEFT would look for tensors on a vision tower's modules of the same names.
  if (family.is_wrapped)
    config.exclude_modules.regex = fmt::format(".*({}).*", fmt::join(family.wrapper->towers, "|"));
  return config;
}

/// The cure for a target that matches nothing.
std::string adaptable_names(const LoadPlan& model, const std::vector<Site>& sites) {
  const auto add = [](std::vector<std::string_view>& names, std::string_view name) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  };
  std::vector<std::string_view> modules;
  for (const ModulePlan& module : model.modules) {
    const bool is_parameter = module.spec.experts > 0 || module.spec.is_router;
    if (module.spec.is_matrix() &&
        (!is_parameter || model.family->experts.peft_targets_by_module_name))
      add(modules, suffixes_of(module.path).back());
  }
  std::vector<std::string_view> parameters;
  for (const Site& site : sites) {
    if (!site.parameter.empty()) add(parameters, suffixes_of(site.parameter).rbegin()[1]);
  }
  std::string cure =
      fmt::format("LoRA's targets can be all-linear, or any of {}", fmt::join(modules, ", "));
  if (parameters.empty()) return cure;
  return fmt::format("{}; {} can be any of {}", cure, spell_options("--lora-target-parameters"),
                     fmt::join(parameters, ", "));
}

/// PEFT once took an entry of `modules_to_save` for any path that ends in it, dot or no dot.
void name_loosely_saved(LoraConfig& config, const std::vector<Site>& sites,
                        const TensorIndex& stored) {
  for (const std::string& entry : std::exchange(config.modules_to_save, {})) {
    bool is_needed = false;
    bool is_replaced = false;
    for (const Site& site : sites) {
      if (lies_within(site.path, entry)) {
        is_needed = true;
      } else if (site.path.ends_with(entry) &&
                 stored.contains(AdapterTensor(site, TensorKind::weight).name)) {
        config.modules_to_save.push_back(site.path);
        is_replaced = true;
      }
    }
    if (is_needed || !is_replaced) config.modules_to_save.push_back(entry);
  }
}

/// With `ensure_weight_tying`, PEFT gives a tied head whatever the embedding has. It saves the
/// tensors of both, but names only the embedding.
void name_tied_head(LoraConfig& config, const Site& head, const TensorIndex& stored) {
  if (!std::exchange(config.ensure_weight_tying, false)) return;
  const TargetRules rules(config);
  if (rules.saves(head.path) || rules.targets_module(head.path)) return;
  if (stored.contains(AdapterTensor(head, TensorKind::a).name)) {
    ModuleChoice& targets = config.target_modules;
    targets.regex ? void(*targets.regex += "|" + head.path) : targets.names.push_back(head.path);
  } else if (stored.contains(AdapterTensor(head, TensorKind::weight).name) &&
             !config.modules_to_save.empty()) {
    config.modules_to_save.push_back(head.path);
  }
}

/// PEFT may store the embedding and the head as they were, and loads them over the base's own. They
/// take memory here only if they differ.
void take_base_copies(AdapterPlan& plan, const std::vector<Site>& sites, const LoadPlan& model,
                      TensorIndex& unused) {
  const auto replaces = [&](const Site& site) {
    return std::ranges::any_of(plan.tensors, [&](const AdapterTensor& tensor) {
      return tensor.kind == TensorKind::weight && tensor.site.spec.id == site.spec.id;
    });
  };
  for (const bool is_head : {false, true}) {
    const Site& site = is_head ? sites.back() : sites.front();
    const Site& other = is_head ? sites.front() : sites.back();
    const ModulePlan& module = is_head ? model.modules.back() : model.modules.front();
    const std::optional<StoredTensor>& own = module.weight;
    for (const char* wrapper : {"base_layer", "token_adapter.base_layer", ""}) {
      AdapterTensor copy(site, TensorKind::weight, 0, wrapper);
      const auto found = unused.find(copy.name);
      if (found == unused.end() || replaces(site)) continue;
      copy.check(found->second);
      copy.stored = std::move(unused.extract(found).mapped());
      const bool is_resized = own && own->path == copy.stored->path;
      const bool differs =
          module.quantized || (own && own->file && !have_same_values(*own, *copy.stored));
      if (!is_resized && !differs) continue;
      copy.is_frozen = true;
      copy.is_in_base = is_resized && own->dtype == module.dtype;
      if (model.has_tied_head()) copy.tied_module = other.spec.id;
      plan.tensors.push_back(std::move(copy));
    }
  }
}

/// Beside a module in `modules_to_save`, PEFT may store its original and a second copy; and for a
/// tied head, the embedding's token rows again. Some variants leave state that only training uses.
void drop_duplicates(const AdapterPlan& plan, const Site& head, TensorIndex& unused) {
  std::erase_if(unused, [](const auto& entry) {
    constexpr std::array kParts{".lora_velora_embed", ".lora_monteclora_sampler.",
                                ".trainable_tokens_original", ".trainable_tokens_delta."};
    return std::ranges::any_of(
        kParts, [&](const char* part) { return entry.first.find(part) != std::string::npos; });
  });
  for (const AdapterTensor& tensor : plan.tensors) {
    if (tensor.is_lora()) continue;
    if (tensor.tied_module) unused.erase(AdapterTensor(head, TensorKind::token_rows).name);
    for (const char* wrapper : {"original_module", "modules_to_save"})
      unused.erase(AdapterTensor(tensor.site, tensor.kind, 0, wrapper).name);
  }
}

/// Takes out the tensors for towers and for other modules that the text model does without, and
/// gives those modules' paths.
std::vector<std::string> take_unused_modules(AdapterPlan& plan, const LoadPlan& model,
                                             const std::vector<Site>& sites, TensorIndex& unused) {
  std::vector<std::string> paths;
  std::set<std::string_view> towers;
  int in_towers = 0;
  std::erase_if(unused, [&](const auto& entry) {
    if (!entry.first.starts_with(kPeftPrefix)) return false;
    const std::string name = entry.first.substr(kPeftPrefix.size());
    const std::string path = name.substr(0, name.find(".lora_"));
    if (const std::string_view tower = model.family->tower_of(path); !tower.empty()) {
      towers.insert(tower);
      ++in_towers;
    } else if ((!model.family->is_unused(path) && !model.family->is_in_mtp(path, model.spec)) ||
               std::ranges::count(sites, path, &Site::path) > 0) {
      return false;
    }
    paths.push_back(path);
    return true;
  });
  if (in_towers > 0) {
    plan.warnings.push_back(
        fmt::format("{} of the adapter's tensors are left out, since text does not pass through {}",
                    in_towers, fmt::join(towers, " or ")));
  }
  return paths;
}

void require_match(const std::string& adapter, const TensorIndex& unused,
                   const std::vector<std::string>& missing,
                   const std::vector<std::string>& unmatched) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : unused) names.push_back(name);
  std::vector<std::string> faults;
  if (!names.empty()) faults.push_back("has tensors that match nothing: " + first_few(names));
  if (!missing.empty()) faults.push_back("lacks the tensors " + first_few(missing));
  if (faults.empty()) return;
  if (!unmatched.empty()) faults.push_back("finds no module for " + first_few(unmatched));
  const CurableError fault = error("the adapter {} {}", adapter, fmt::join(faults, "; it "));
  if (!names.empty() && !names.front().starts_with(kPeftPrefix))
    throw fault.cure("start each name with '{}', as PEFT does", kPeftPrefix);
  throw fault.cure("check that it was made for this model, and that its files belong together");
}

AdapterPlan plan_of_gguf_lora(const LoadPlan& model, const gguf::Reader& file) {
  const std::vector<Site> sites = sites_of(model, ExpertLayout::stacked, {});
  const GgufLora lora(file, model, sites);
  AdapterPlan plan{.config = lora.config()};
  list_tensors(plan, sites, model);
  for (AdapterTensor& tensor : plan.tensors) tensor.stored = lora.stored(tensor);
  return plan;
}

}  // namespace

AdapterPlan AdapterPlan::fresh(const LoadPlan& model, const LoraSettings& settings) {
  check_settings(settings);
  const Family& family = *model.family;
  const std::vector<Site> sites = sites_of(model, ExpertLayout::stacked, {});
  AdapterPlan plan{.config = config_from(settings, family)};
  LoraConfig& config = plan.config;
  if (model.spec.head.labels != 0) save_score_head(config);
  resolve_targets(config, sites, family);
  spell_out_targets(config, sites, family);
  require_targets_that_peft_accepts(config, sites, family);
  keep_saved_modules_out_of_towers(config, sites, model);
  if (const auto unmatched = unmatched_targets(config, sites, {}); !unmatched.empty()) {
    throw error("no module of the model matches {}", first_few(unmatched))
        .cure("{}", adaptable_names(model, sites));
  }
  if (!config.target_parameters.empty() && (config.use_dora || config.dropout > 0)) {
    throw error("PEFT cannot load an adapter with {} on experts or their router",
                config.use_dora ? spell_options("--use-dora") : spell_options("--lora-dropout"))
        .cure("drop it, or set --lora-target-modules to the attention's modules");
  }
  if (const auto unmatched = list_tensors(plan, sites, model); !unmatched.empty()) {
    throw error("the rank or alpha pattern {} matches none of the targets", first_few(unmatched))
        .cure("write it to match all of a path, or all that follows one of its dots");
  }
  if (std::ranges::none_of(plan.tensors, &AdapterTensor::is_lora)) {
    throw error("every target is in modules_to_save too, which leaves nothing for LoRA")
        .cure("target other modules");
  }
  return plan;
}

AdapterPlan AdapterPlan::saved(const LoadPlan& model, const Repository& adapter) {
  if (adapter.is_gguf() && model.spec.head.labels != 0) {
    throw error("the GGUF adapter {} cannot be part of a classifier", adapter.name())
        .cure("use the PEFT adapter that it was made from");
  }
  if (adapter.is_gguf()) return plan_of_gguf_lora(model, adapter.gguf());
  AdapterPlan plan{.config = LoraConfig::read(Config::read(adapter.require(kAdapterConfigFile)))};
  LoraConfig& config = plan.config;
  TensorIndex unused = read_adapter_tensors(adapter);
  const Family& family = *model.family;
  const bool needs_new_head = model.modules.back().is_new && !has_score_head(unused);
  if (model.spec.head.labels != 0) {
    drop_lm_head(config, unused, family);
    if (needs_new_head || has_score_head(unused)) save_score_head(config);
  }
  const std::vector<Site> sites =
      sites_of(model, layout_of_saved(family, !config.target_parameters.empty(), unused), unused);
  resolve_targets(config, sites, family);
  name_loosely_saved(config, sites, unused);
  name_tied_head(config, sites.back(), unused);
  if (const auto unmatched = list_tensors(plan, sites, model); !unmatched.empty()) {
    plan.warnings.push_back(
        fmt::format("the adapter's rank or alpha pattern {} matches none of its targets",
                    first_few(unmatched)));
  }

  std::vector<std::string> missing;
  for (AdapterTensor& tensor : plan.tensors) {
    if (auto found = unused.extract(tensor.name)) {
      tensor.stored = std::move(found.mapped());
    } else if (!needs_new_head || tensor.site.spec.id.name != ModuleName::head) {
      missing.push_back(tensor.name);
    }
  }
  drop_duplicates(plan, sites.back(), unused);
  take_base_copies(plan, sites, model, unused);
  const std::vector<std::string> other_paths = take_unused_modules(plan, model, sites, unused);
  const std::vector<std::string> unmatched = unmatched_targets(config, sites, other_paths);
  require_match(adapter.name(), unused, missing, unmatched);
  // People list the names of many families at once, and PEFT takes those that it finds.
  if (!unmatched.empty())
    plan.warnings.push_back("the model has no module for the adapter's " + first_few(unmatched));
  if (plan.tensors.empty()) {
    throw error("the adapter {} changes no module", adapter.name())
        .cure("check its target_modules, exclude_modules and layers_to_transform");
  }
  for (const AdapterTensor& tensor : plan.tensors) {
    if (tensor.stored) tensor.check(*tensor.stored);
  }
  return plan;
}

std::vector<std::int64_t> AdapterPlan::parameter_sizes() const {
  std::vector<std::int64_t> sizes;
  for (const AdapterTensor& tensor : tensors) {
    if (!tensor.is_frozen) sizes.push_back(tensor.size());
  }
  return sizes;
}

std::string AdapterPlan::digest() const {
  std::uint64_t sum = 0;
  for (const AdapterTensor& tensor : tensors)
    sum += tensor.is_frozen || !tensor.stored ? 0 : tensor.digest();
  return fmt::format("{:016x}", sum);
}

std::uint64_t AdapterPlan::resident_bytes() const {
  std::uint64_t values = 0;
  for (const AdapterTensor& tensor : tensors) {
    if (tensor.is_in_base) continue;
    const bool has_transpose = tensor.kind == TensorKind::a || tensor.kind == TensorKind::b;
    values += tensor.size() * (has_transpose ? 2 : 1);
  }
  return values * sizeof(float);
}

}  // namespace kbit
