#include "runtime/draft_model.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "base/log.h"
#include "engine/speculative/estimates.h"
#include "model/loading/memory_plan.h"
#include "runtime/model_state.h"
#include "runtime/placement_search.h"
#include "runtime/vocabulary.h"
#include "text/tokenizer/formats/tokenizer_files.h"

namespace kbit {
namespace {

OpenedModel open_draft_model(const OpenedModel& target) {
  const LoadOptions& given = target.options;
  LoadOptions options;
  options.revision = given.draft_revision;
  options.load_format = given.load_format;
  options.kv_cache_dtype = given.kv_cache_dtype;
  options.max_num_seqs = std::min(given.max_num_seqs, kMaxDraftedSequences);
  options.reserve_for_requests = given.reserve_for_requests;
  // This device is never used, so it is the cheapest to open.
  options.device = "cpu";
  options.threads = 1;
  try {
    OpenedModel opened(given.draft_model, options, QuantPolicy(options), DefaultQuant::nf4);
    opened.require_language_model("draft tokens");
    opened.backend = target.backend;
    return opened;
  } catch (const Error& failure) {
    throw error("--draft-model cannot be opened: {}", failure.cause()).cure("{}", failure.cure());
  }
}

/// Models of one family differ in their padding and in a few added tokens, which only costs the
/// draft tokens that meet them. So those are not compared.
void check_vocabulary(const OpenedModel& draft, const OpenedModel& target,
                      const text::Tokenizer* tokenizer) {
  constexpr int kMaxExtraTokens = 1024;
  const auto refusal = [&](std::string_view difference) {
    return error("the draft model {} has another vocabulary than {}: {}", draft.name, target.name,
                 difference)
        .cure("give --draft-model a smaller model with the same tokenizer");
  };
  const auto check_sizes = [&](int own, int wanted) {
    if (std::abs(own - wanted) > kMaxExtraTokens)
      throw refusal(fmt::format("it has {} tokens, not {}", own, wanted));
  };
  if (!text::has_tokenizer(draft.repository) || !text::has_tokenizer(target.repository))
    return check_sizes(draft.architecture.spec.vocab_size, target.architecture.spec.vocab_size);

  const auto loaded = tokenizer == nullptr ? tokenizer_of(target.repository) : nullptr;
  const text::Tokenizer& wanted = tokenizer == nullptr ? *loaded : *tokenizer;
  const auto own = tokenizer_of(draft.repository);
  check_sizes(own->size(), wanted.size());
  if (const auto difference = first_token_difference(*own, wanted, ComparedTokens::ordinary))
    throw refusal(*difference);
}

/// The bytes of weights that a decode step of one sequence reads.
double step_bytes(const LoadPlan& plan, const Backend& backend) {
  double bytes = 0;
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.kind != ModuleKind::linear) continue;
    bytes +=
        module.spec.active_fraction() * static_cast<double>(inference_bytes(plan, module, backend));
  }
  return bytes;
}

}  // namespace

DraftModel::DraftModel(const OpenedModel& target, const text::Tokenizer* tokenizer)
    : opened_(open_draft_model(target)) {
  check_vocabulary(opened_, target, tokenizer);
}

LoadPlan DraftModel::plan() const {
  LoadPlan usual = opened_.plan();
  const auto is_stored_quantized = [](const ModulePlan& m) { return bool(m.quantized); };
  if (opened_.adapter || std::ranges::any_of(usual.modules, is_stored_quantized)) return usual;
  // The LM head is a third of a small model, and in 4 bits it changes few draft tokens.
  LoadOptions options = opened_.options;
  options.quantize_head = true;
  try {
    LoadPlan smaller = opened_.plan(QuantPolicy(options));
    return smaller.overruled.empty() ? smaller : usual;
  } catch (const Error&) {
    return usual;
  }
}

void DraftModel::reserve_memory(OpenedModel& target) {
  take_from_budget(target);
  place_for_inference(target);
  if (!target.placement.is_split()) return;
  // Only now does the target leave room for the draft model's KV cache.
  take_from_budget(target);
  place_for_inference(target);
}

void DraftModel::take_from_budget(OpenedModel& target) {
  const Backend& backend = *target.backend;
  const LoadPlan own = plan();
  const LoadPlan targets = target.plan();
  std::uint64_t weights = own.adapter_bytes;
  for (const ModulePlan& module : own.modules) weights += resident_bytes(own, module, backend);
  // Loading and the forward passes need their memory at different times.
  target.draft_model_bytes =
      weights + std::max(staging_bytes(own),
                         pass_bytes(own.spec, ModelDrafter::kBatchTokens, kMaxDraftedSequences));

  // Its KV cache takes at most a quarter of what the two models leave. Beyond one whole context,
  // so many tokens are enough for the few sequences that draft at once.
  constexpr int kSharedTokens = 16384;
  const MemoryPlan rest = plan_memory(targets, backend, target.options, target.budget());
  const std::uint64_t room = rest.cache_room / 4;
  const KvCacheSizer sizer = cache_sizer(own, backend, opened_.options);
  const int context = std::max(
      1, sizer.fitting_context(std::min(rest.estimate.context, own.spec.max_positions), room));
  const CacheSize cache = sizer.fill(context, room, room / 2, kSharedTokens / kKvBlockTokens,
                                     opened_.options.max_num_seqs);
  target.draft_model_bytes += sizer.bytes(cache);

  // A small model's step is further from the memory bandwidth than a large one's.
  constexpr double kOverhead = 1.3;
  settings_ = {cache_format(own, opened_.options), cache, context, targets.spec.vocab_size,
               kOverhead * step_bytes(own, backend) / step_bytes(targets, backend)};
}

std::unique_ptr<Drafter> DraftModel::load() const {
  const ModelDrafter::Settings& settings = settings_.value();
  const LoadPlan own = plan();
  for (const std::string& warning : own.warnings) log::warning("{}: {}", opened_.name, warning);
  if (settings.relative_cost >= AcceptanceRates::kPrior) {
    log::warning("the draft model {} is not much smaller than the model, so it will hardly be used",
                 opened_.name);
  }
  Backend& backend = *opened_.backend;
  std::unique_ptr<Decoder> decoder = opened_.load_decoder(own, backend);
  std::shared_ptr<const Adapter> adapter;
  if (opened_.adapter_plan)
    adapter = load_frozen_adapter(*opened_.adapter_plan, own, backend, *decoder)->modules;
  return std::make_unique<ModelDrafter>(backend, std::move(decoder), std::move(adapter), settings);
}

}  // namespace kbit
