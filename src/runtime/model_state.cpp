#include "runtime/model_state.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/strings.h"
#include "model/families/tokenizer_classes.h"
#include "runtime/draft_model.h"
#include "runtime/memory_fit.h"
#include "runtime/placement_search.h"
#include "text/tokenizer/formats/tokenizer_files.h"

namespace kbit {
namespace {

Speculation speculation_for(const LoadOptions& options, const Backend& backend) {
  if (options.num_speculative_tokens < 1) {
    throw error("--num-speculative-tokens is {}", options.num_speculative_tokens)
        .cure("set it to 1 or more");
  }
  const bool can_look_up = backend.capabilities().prompt_lookup;
  if (!can_look_up && options.speculative == true)
    log::info("note: --speculative has no effect on a GPU");
  return {.prompt_lookup = can_look_up && options.speculative.value_or(true),
          .max_draft_tokens = options.num_speculative_tokens};
}

}  // namespace

Tokenizer::State::State(const Repository& repository, const TokenizerOptions& options)
    : name(repository.name()) {
  const text::TokenizerClass tokenizer_class = tokenizer_class_of(repository);
  tokenizer = text::Tokenizer::load(repository, tokenizer_class);
  chat = text::ChatFormat::load(repository, tokenizer, options, tokenizer_class);
}

const text::ChatFormat& Tokenizer::State::require_chat() const {
  if (chat) return *chat;
  throw error("{} has no chat template", name)
      .cure("give one with --chat-template, or use a raw prompt");
}

std::uint64_t AdapterMemory::total() {
  std::erase_if(sizes_, [](const auto& entry) { return entry.first.expired(); });
  std::uint64_t sum = 0;
  for (const auto& [adapter, bytes] : sizes_) sum += bytes;
  return sum;
}

std::shared_ptr<const EngineAdapter> load_frozen_adapter(const AdapterPlan& adapter,
                                                         const LoadPlan& plan, Backend& backend,
                                                         Decoder& decoder) {
  const std::shared_ptr<Adapter> modules =
      PeftAdapter(adapter, plan, backend, /*is_trained=*/false, 0).modules();
  // The digest comes first, since it must cover all the values and not only this rank's shard.
  auto loaded = std::make_shared<const EngineAdapter>(modules);
  decoder.prepare(modules);
  return loaded;
}

Model::State::State(OpenedModel& opened, std::optional<Serving> serving)
    : generation(opened.generation_config()), embedding(opened.embedding_config()) {
  const LoadOptions& options = opened.options;
  // Everything that can fail without the weights is checked before they are downloaded.
  if (!serving && (!opened.policy.dummy_weights() || text::has_tokenizer(opened.repository))) {
    tokenizer = Tokenizer(std::make_shared<Tokenizer::State>(opened.repository, options));
  }
  opened.start_ranks();
  Speculation speculation = speculation_for(options, *opened.backend);
  std::optional<DraftModel> draft;
  if (!options.draft_model.empty()) {
    opened.require_language_model("use a draft model");
    draft.emplace(opened, tokenizer ? tokenizer->state_->tokenizer.get() : nullptr);
  }
  const auto place_weights = [&] {
    draft ? draft->reserve_memory(opened) : place_for_inference(opened);
  };
  if (opened.needs_download()) {
    place_weights();
    require_fit(opened, opened.plan(), options);
  }

  opened.read_headers();
  if (draft) draft->read_headers();
  place_weights();
  const LoadPlan plan = opened.plan();
  log_warnings(plan);
  MemoryPlan memory_plan = require_fit(opened, plan, options);
  const CacheFormat cache = cache_format(plan, options);
  const KvCacheSizer sizer = cache_sizer(plan, *opened.backend, options);
  resize_cache(memory_plan, sizer, options);
  const MemoryEstimate& memory = memory_plan.estimate;
  if (!memory.fits()) {
    log::info("note: the context is {} tokens, not the model's {}, to fit in {} ({})",
              memory.fitting_context, memory.context, format_bytes(memory.budget.value),
              memory.budget.reason);
  }
  if (const int slots = memory_plan.cache.state_slots;
      serving && slots > 0 && slots < options.max_num_seqs) {
    log::info(
        "note: the cache has room for {} at once, since each has a recurrent state of {}; "
        "--kv-cache-memory-bytes makes it larger",
        counted(slots, "sequence"), format_bytes(sizer.slot_bytes()));
  }
  info = opened.describe(plan, memory);
  if (info.offloaded_bytes != 0) {
    log::info("note: {}", describe_placement(info));
    spare_host_bytes = memory.host.budget.value - memory.host.total;
  }
  limits = {info.context,
            memory_plan.cache,
            {batch_tokens(options, *opened.backend), options.max_num_seqs,
             serving ? serving->max_loras : 0}};
  spare_bytes = memory_plan.cache_room - sizer.bytes(limits.cache);
  source.emplace(opened);
  backend = opened.backend;
  backend->note_plan(fmt::format("{} of {}: weights {}, and a KV cache of {} for {} tokens",
                                 format_bytes(memory.total), format_bytes(memory.budget.value),
                                 format_bytes(memory.weights),
                                 format_bytes(memory.cache + memory.states), memory.context));
  decoder = opened.load_decoder(plan, *backend);
  if (opened.adapter_plan)
    adapter = load_frozen_adapter(*opened.adapter_plan, plan, *backend, *decoder);
  if (draft) speculation.draft_model = draft->load();
  engine = std::make_shared<Engine>(*backend, *decoder, cache, limits, std::move(speculation));
  const int last_prefill_layer = plan.spec.last_state_writer();
  for (const ModulePlan& module : plan.modules) {
    const ModuleSpec& spec = module.spec;
    if (spec.kind != ModuleKind::linear) continue;
    const double fraction = spec.active_fraction();
    bytes_by_token_fraction[fraction] += inference_bytes(plan, module, *backend);
    if (spec.id.name != ModuleName::head && spec.id.layer <= last_prefill_layer)
      layer_weights += fraction * static_cast<double>(spec.rows * spec.cols);
  }
}

Model::State::State(const State& other, const OpenedModel& opened)
    : source(opened),
      generation(opened.generation_config()),
      embedding(opened.embedding_config()),
      limits(other.limits),
      spare_bytes(other.spare_bytes),
      layer_weights(other.layer_weights),
      bytes_by_token_fraction(other.bytes_by_token_fraction),
      backend(other.backend),
      decoder(other.decoder),
      engine(other.engine),
      shared(other.shared) {
  if (text::has_tokenizer(opened.repository))
    tokenizer = Tokenizer(std::make_shared<Tokenizer::State>(opened.repository, opened.options));
  const LoadPlan plan = opened.plan();
  const std::optional<AdapterPlan>& replaced = other.source->adapter_plan;
  info = opened.describe(plan, {.weights = other.info.memory_bytes + plan.adapter_bytes -
                                           (replaced ? replaced->resident_bytes() : 0),
                                .fitting_context = other.info.context});
  if (!opened.adapter_plan) return;

  if (const std::uint64_t room = spare_bytes - shared->added.total(); plan.adapter_bytes > room) {
    throw error("the adapter takes {}, but the budget leaves {}", format_bytes(plan.adapter_bytes),
                format_bytes(room))
        .cure("unload another, or load the model with more memory or a shorter context");
  }
  for (const std::string& warning : opened.adapter_plan->warnings) log::warning("{}", warning);
  adapter = load_frozen_adapter(*opened.adapter_plan, plan, *backend, *decoder);
  shared->added.add(adapter, plan.adapter_bytes);
}

Model::State::~State() {
  const std::lock_guard lock(shared->mutex);
  adapter.reset();
}

std::unique_ptr<Model::State> Model::State::load_to_compare(const std::string& model,
                                                            std::int64_t context) const {
  const LoadOptions& options = source->options;
  LoadOptions rest;
  if (model == source->name) rest.revision = options.revision;
  rest.compute_dtype = "float32";
  rest.device = options.device;
  rest.threads = options.threads;
  const std::uint64_t taken = info.memory_bytes + source->draft_model_bytes;
  rest.max_memory = options.max_memory != 0 ? options.max_memory - taken : 0;
  rest.max_model_len = static_cast<int>(context);
  rest.max_num_batched_tokens = std::min(limits.batch.batch_tokens, rest.max_model_len);
  rest.max_num_seqs = 1;

  // The usual errors would name options that apply only to the first model.
  OpenedModel opened(model, rest, QuantPolicy::as_stored());
  opened.require_language_model("have a perplexity");
  if (const int most = opened.architecture.spec.max_positions; context > most) {
    throw error("the --against model {} was made for {} positions, but a window has {} tokens",
                model, most, context)
        .cure("set --context to {} or less", most);
  }
  try {
    return std::make_unique<State>(opened);
  } catch (const DoesNotFit& refusal) {
    const MemoryEstimate& memory = refusal.estimate;
    throw error(
        "the --against model {} needs {} at a --context of {}, but the first model leaves {} ({})",
        model, format_bytes(memory.total), context, format_bytes(memory.budget.value),
        memory.budget.reason)
        .cure("allow more memory, or {}",
              memory.fitting_context > 0
                  ? format_message("set --context to {} or less", memory.fitting_context)
                  : "compare with a checkpoint that is stored in fewer bits");
  }
}

const Tokenizer& Model::State::require_tokenizer() const {
  if (!tokenizer) {
    throw error("the model has no tokenizer, so it cannot read or write text")
        .cure("add the model's tokenizer files to its folder");
  }
  return *tokenizer;
}

}  // namespace kbit
