#include "model/adapter/base_check.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace kbit {
namespace {

void require_not_merged(const std::string& adapter, const AdapterPlan& plan,
                        const AdapterBase& recorded, const AdapterBase& in_use) {
  const std::vector<std::string>& merged = in_use.fingerprint.merged_adapters;
  if (merged.empty()) return;
  const std::string digest = plan.digest();
  const auto is_same_fine_tune = [&](const std::string& entry) {
    return entry.starts_with(digest) ||
           (!recorded.lineage.empty() && entry.ends_with("-" + recorded.lineage));
  };
  if (std::ranges::any_of(merged, is_same_fine_tune)) {
    throw error(
        "the adapter {}, or another stage of its training, is already merged into {}, and would be "
        "applied twice",
        adapter, in_use.name)
        .cure("use that model without the adapter, or give the adapter its own base");
  }
  // The hash of the norms differs for a merged model, even where the norms themselves do not.
  const std::string& norms = recorded.fingerprint.norms;
  if (std::ranges::count(merged, kUnknownAdapter) > 0 && !norms.empty() &&
      !in_use.fingerprint.norms.empty() && norms != in_use.fingerprint.norms) {
    throw error(
        "the adapter {} was not trained on {}, a merged model that does not list its adapters, so "
        "it might be applied twice",
        adapter, in_use.name)
        .cure("give the adapter its own base, or merge that model again, which lists them");
  }
}

/// Compares bases by name, for an adapter that records nothing else. PEFT's revision may be a
/// branch.
std::optional<std::string> other_source(const AdapterBase& recorded, const AdapterBase& in_use) {
  constexpr size_t kCommitLength = 40;
  const bool is_from_hub = !in_use.revision.empty();
  if (is_from_hub && recorded.name == in_use.name) {
    if (recorded.revision.size() != kCommitLength || recorded.revision == in_use.revision)
      return {};
    return fmt::format("revision {} of {}", recorded.revision, recorded.name);
  }
  std::error_code absent;
  const bool is_derived = !in_use.fingerprint.merged_adapters.empty() &&
                          !fs::equivalent(recorded.name, in_use.name, absent);
  if (recorded.name.empty() || !(is_from_hub || is_derived)) return {};
  return recorded.name;
}

bool have_other_norms(const AdapterBase& first, const AdapterBase& second) {
  const std::string& norms = first.fingerprint.norms;
  return !norms.empty() && !second.fingerprint.norms.empty() && norms != second.fingerprint.norms;
}

/// "a checkpoint in gptq", or "a base with --quant nf4".
std::string describe_quantization(const AdapterBase& base) {
  if (base.checkpoint_format.empty()) return "a base with" + base.quantization_as_options();
  return fmt::format("a checkpoint in {}", base.checkpoint_format);
}

}  // namespace

void require_mergeable_base(const AdapterBase& recorded, const AdapterBase& in_use,
                            bool into_original) {
  // A compressed-tensors checkpoint does not say whether it was made with AWQ or SmoothQuant.
  const bool may_be_rescaled =
      recorded.has_folded_scales || in_use.has_folded_scales ||
      (into_original && recorded.checkpoint_format == "compressed-tensors");
  if (!may_be_rescaled || !have_other_norms(recorded, in_use)) return;
  throw error(
      "the adapter was trained on {}, whose norms are not those of {}; AWQ and SmoothQuant rescale "
      "the inputs of the matrices, so the update would be wrong there",
      recorded.name, in_use.name)
      .cure("merge it into the base that it was trained on, without --into original");
}

std::string merged_entry(const AdapterPlan& plan, const AdapterBase& recorded) {
  return recorded.lineage.empty() ? plan.digest() : plan.digest() + "-" + recorded.lineage;
}

std::vector<std::string> check_base(const Repository& adapter, const AdapterPlan& plan,
                                    BaseChoice choice, const AdapterBase& in_use,
                                    const Repository& files) {
  const AdapterBase recorded = AdapterBase::read(adapter);
  require_not_merged(adapter.name(), plan, recorded, in_use);
  const std::vector<std::string> changes =
      recorded.fingerprint.changes_in(in_use.fingerprint, files);
  if (!changes.empty() && choice == BaseChoice::adapters) {
    throw error("{} has changed since the adapter {} was trained on it: {}", in_use.name,
                adapter.name(), fmt::join(changes, "; "))
        .cure("restore it, or name the base to use, as in: BASE --adapter {}", adapter.name());
  }

  std::vector<std::string> warnings;
  const auto differ = [&](std::string_view was, std::string_view is) {
    warnings.push_back(fmt::format(
        "the adapter was trained {}, but is applied to {}, so its answers may differ", was, is));
  };
  if ((recorded.has_folded_scales || in_use.has_folded_scales) &&
      have_other_norms(recorded, in_use)) {
    warnings.push_back(
        fmt::format("the adapter was trained on {} and does not fit {}, since {} has rescaled the "
                    "inputs of the "
                    "matrices in one of them; train it on the base that it will run on",
                    recorded.name, in_use.name,
                    (recorded.has_folded_scales ? recorded : in_use).checkpoint_format));
  } else if (!changes.empty()) {
    differ("on " + recorded.name,
           fmt::format("another model, {} ({})", in_use.name, fmt::join(changes, "; ")));
  } else if (recorded.fingerprint.matrices.empty()) {
    const std::optional<std::string> source = other_source(recorded, in_use);
    if (source && (recorded.fingerprint.norms.empty() || recorded.name == in_use.name)) {
      differ("on " + *source,
             recorded.name == in_use.name ? "revision " + in_use.revision : in_use.name);
    }
  }
  if (!recorded.weights) return warnings;
  const std::string options = recorded.quantization_as_options();
  const auto is_beyond_options = [](const AdapterBase& base) {
    return !base.checkpoint_format.empty() && base.weights && base.weights->quant == "none";
  };
  if (is_beyond_options(recorded) || is_beyond_options(in_use)) {
    if (recorded.checkpoint_format != in_use.checkpoint_format) {
      differ("on " + describe_quantization(recorded), describe_quantization(in_use));
    } else if (changes.empty() && !in_use.fingerprint.storage.empty() &&
               recorded.fingerprint.storage != in_use.fingerprint.storage) {
      differ("on " + describe_quantization(recorded), "one with other types or group sizes");
    }
  } else if (options != in_use.quantization_as_options()) {
    differ("with" + options, "a base with" + in_use.quantization_as_options());
  } else if (recorded.method != in_use.method) {
    differ(fmt::format("on {} codes", name_of(recorded.method)),
           fmt::format("{} ones", name_of(in_use.method)));
  }
  return warnings;
}

}  // namespace kbit
