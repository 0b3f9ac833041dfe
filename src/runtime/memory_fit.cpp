#include "runtime/memory_fit.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/message.h"
#include "base/strings.h"
#include "runtime/placement_search.h"

namespace kbit {
namespace {

/// A change to the options that may save memory.
struct Saving {
  /// An option with a value is to be set, and one without is to be left out.
  const char* option;
  void (*apply)(LoadOptions&);
};

/// An option that is 0 is left to the device, whose choice is at least `most`.
void limit_to(int& option, int most) {
  option = option == 0 ? most : std::min(option, most);
}

/// Savings in order of severity, the mildest first.
constexpr std::array<Saving, 12> kSavings{{
    {"--max-num-seqs 1", [](LoadOptions& o) { o.max_num_seqs = 1; }},
    {"--max-num-batched-tokens 512",
     [](LoadOptions& o) { limit_to(o.max_num_batched_tokens, 512); }},
    {"--max-num-batched-tokens 32", [](LoadOptions& o) { limit_to(o.max_num_batched_tokens, 32); }},
    {"--compute-dtype auto", [](LoadOptions& o) { o.compute_dtype = "auto"; }},
    {"--dtype", [](LoadOptions& o) { o.dtype = "auto"; }},
    {"--quant-block-size", [](LoadOptions& o) { o.quant_block_size.reset(); }},
    {"--keep-in-fp32", [](LoadOptions& o) { o.keep_in_fp32.clear(); }},
    {"--skip-modules", [](LoadOptions& o) { o.skip_modules.clear(); }},
    {"--quantization-config", [](LoadOptions& o) { o.quantization_config.clear(); }},
    {"--int8-threshold", [](LoadOptions& o) { o.int8_threshold.reset(); }},
    {"--quant nf4",
     [](LoadOptions& o) {
       o.quant = "nf4";
       o.load_in_4bit.reset();
     }},
    {"--quantize-head true", [](LoadOptions& o) { o.quantize_head = true; }},
}};
/// So many of the first savings cost only speed. The others change the model's output.
constexpr size_t kHarmlessSavings = 3;
/// Below this many tokens, context is worth more than precision.
constexpr int kUsableContext = 512;

using Savings = std::bitset<kSavings.size()>;

/// Plans again with `savings` applied, so a saving that the checkpoint overrules counts for
/// nothing. Contradictory options give an empty estimate, in which no context fits.
MemoryEstimate estimate_with(Savings savings, const OpenedModel& model, LoadOptions options,
                             const Choice<std::uint64_t>& budget) {
  for (size_t i = 0; i < savings.size(); ++i) {
    if (savings[i]) kSavings[i].apply(options);
  }
  try {
    const LoadPlan plan = model.plan(QuantPolicy(options));
    MemoryEstimate estimate = plan_memory(plan, *model.backend, options, budget).estimate;
    if (!plan_host_memory(plan, *model.backend, options, model.host_budget()).fits())
      estimate.fitting_context = 0;
    return estimate;
  } catch (const Error&) {
    return {};
  }
}

/// Whether the model loads, perhaps with a shortened context.
bool runs(const MemoryEstimate& estimate, const LoadOptions& options) {
  return estimate.fitting_context >= std::max(1, options.max_model_len) && estimate.host.fits();
}

Remedy remedy_of(Savings savings) {
  Remedy remedy;
  for (size_t i = 0; i < savings.size(); ++i) {
    if (!savings[i]) continue;
    const char* option = kSavings[i].option;
    if (std::string_view(option).find(' ') == std::string_view::npos) {
      remedy.without.emplace_back(spell_options(option));
    } else {
      remedy.with += fmt::format("{} ", spell_options(option));
    }
  }
  return remedy;
}

/// The options that fix the placement, if the model fits once they are left out.
std::optional<Remedy> automatic_placement(const OpenedModel& model, const LoadOptions& options) {
  if (model.backend->capabilities().host_memory) return std::nullopt;
  Remedy remedy;
  if (options.gpu_layers >= 0) remedy.without.emplace_back(spell_options("--gpu-layers"));
  if (options.cpu_moe) remedy.without.emplace_back(spell_options("--cpu-moe"));
  if (options.n_cpu_moe) remedy.without.emplace_back(spell_options("--n-cpu-moe"));
  if (remedy.without.empty()) return std::nullopt;
  OpenedModel other = model;
  other.options.gpu_layers = -1;
  other.options.cpu_moe = false;
  other.options.n_cpu_moe.reset();
  other.placement = {};
  place_for_inference(other);
  const MemoryEstimate estimate = plan_inference(other, other.plan(), options).estimate;
  if (!runs(estimate, options)) return std::nullopt;
  return remedy;
}

std::string cure_without_remedy(const OpenedModel& model, const LoadPlan& plan,
                                const LoadOptions& shortest, const Choice<std::uint64_t>& budget) {
  const std::uint64_t least = estimate_with(Savings().set(), model, shortest, budget).total;
  if (least == 0) return "allow more memory, or choose a smaller model";
  const double fraction = static_cast<double>(budget.value) / static_cast<double>(least);
  return fmt::format(
      "no options bring it below {}, so allow more memory, or choose a model of under {:.0f} "
      "million parameters",
      format_bytes(least), std::ceil(fraction * static_cast<double>(plan.parameters()) / 1e6));
}

}  // namespace

std::string Remedy::describe() const {
  if (without.empty()) return "with " + with;
  const std::string dropped = fmt::format("without {}", fmt::join(without, " or "));
  return with.empty() ? dropped : fmt::format("with {} and {}", with, dropped);
}

std::optional<Remedy> find_remedy(const OpenedModel& model, const LoadOptions& options,
                                  const MemoryEstimate& estimate) {
  if (!runs(estimate, options)) {
    if (std::optional<Remedy> remedy = automatic_placement(model, options)) return remedy;
  }
  const auto context_with = [&](Savings savings) {
    return estimate_with(savings, model, options, estimate.budget).fitting_context;
  };
  // Starts from every saving, and takes back those that are not needed, the harshest first.
  Savings savings = Savings().set();
  const auto take_back = [&](size_t first, size_t end, int needed_context) {
    for (size_t i = end; i-- > first;) {
      if (context_with(Savings(savings).reset(i)) >= needed_context) savings.reset(i);
    }
  };
  const int usable = std::min(context_with(savings), kUsableContext);
  if (usable == 0) return std::nullopt;
  take_back(kHarmlessSavings, savings.size(), usable);
  // Smaller batches are worth their slowness if they save the whole context, or double it.
  const int most = context_with(savings);
  take_back(0, kHarmlessSavings, most == estimate.context ? most : std::max(usable, most / 2));

  Remedy remedy = remedy_of(savings);
  if (const int context = context_with(savings); context < estimate.context) {
    remedy.with += format_message("--max-model-len {}", context);
  }
  remedy.with = std::string(trim(remedy.with));
  return remedy;
}

MemoryPlan require_fit(const OpenedModel& model, const LoadPlan& plan, const LoadOptions& options) {
  const Choice<std::uint64_t> budget = model.budget();
  MemoryPlan memory = plan_inference(model, plan, options);
  const MemoryEstimate& estimate = memory.estimate;
  if (runs(estimate, options)) return memory;
  if (estimate.fitting_context >= std::max(1, options.max_model_len)) {
    const HostMemory& host = estimate.host;
    const std::optional<Remedy> remedy = find_remedy(model, options, estimate);
    throw DoesNotFit(
        error(
            "the GPU, with a budget of {} ({}), leaves {} of weights in host memory; the host then "
            "needs {}, but its budget is {} ({})",
            format_bytes(budget.value), budget.reason, format_bytes(host.weights),
            format_bytes(host.total), format_bytes(host.budget.value), host.budget.reason)
            .cure("{}", remedy ? "it would fit " + remedy->describe()
                               : "allow more memory on either, or choose a smaller model"),
        estimate);
  }

  LoadOptions shortest = options;
  shortest.max_model_len = 1;
  const MemoryEstimate least = plan_memory(plan, *model.backend, shortest, budget).estimate;
  std::string need = fmt::format("a context of {} tokens needs {} in all", estimate.context,
                                 format_bytes(estimate.total));
  if (estimate.fitting_context == 0) {
    need = fmt::format("the model needs at least {}, of which {} for weights",
                       format_bytes(least.total), format_bytes(estimate.weights));
    if (least.states > 0)
      need += fmt::format(" and {} for one sequence's recurrent state", format_bytes(least.states));
  }
  const std::optional<Remedy> remedy = find_remedy(model, options, estimate);
  throw DoesNotFit(
      error("{}, but the budget is {} ({})", need, format_bytes(budget.value), budget.reason)
          .cure("{}", remedy ? "it would fit " + remedy->describe()
                             : cure_without_remedy(model, plan, shortest, budget)),
      estimate);
}

}  // namespace kbit
