#include "server/service.h"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "model/adapter/saved_head.h"
#include "model/loading/checkpoint.h"
#include "model/loading/sharding.h"
#include "runtime/memory_fit.h"
#include "runtime/placement_search.h"
#include "text/tokenizer/formats/tokenizer_files.h"

namespace kbit {
namespace {

void check_parser(const char* option, const std::string& given,
                  const std::set<std::string_view>& names) {
  if (given == "auto" || names.contains(given)) return;
  throw error("{} is '{}'", spell_options(option), given)
      .cure("set it to auto, or to one of {}", fmt::join(names, ", "));
}

void check_parsers(const ServeOptions& options) {
  std::set<std::string_view> names;
  for (const text::ToolSyntax* syntax : text::tool_syntaxes()) names.insert(syntax->name);
  if (text::find_tool_syntax(options.tool_call_parser) == nullptr)
    check_parser("--tool-call-parser", options.tool_call_parser, names);
  names = {"none"};
  for (const text::ReasoningSyntax* syntax : text::reasoning_syntaxes())
    names.insert(syntax->names.begin(), syntax->names.end());
  check_parser("--reasoning-parser", options.reasoning_parser, names);
}

bool is_called(const ServedModel& model, const std::string& name) {
  return std::ranges::count(model.names, name) > 0;
}

}  // namespace

Service::Service(const std::string& name, const ServeOptions& given)
    : options_(given), opened_(name, given, QuantPolicy(given)) {
  const Stopwatch clock;
  check_parsers(options_);
  if (opened_.architecture.score_head && !options_.pooling.empty()) {
    throw error("{} is a classifier or a reward model, so --pooling does not apply to it", name)
        .cure("drop it");
  }
  if (opened_.architecture.is_embedding_model() && options_.pooling.empty() &&
      !has_pooling_module(opened_.repository)) {
    throw error("{} has no LM head, and no {} that says how to pool its hidden states", name,
                kModulesFile)
        .cure("give --pooling last or --pooling mean, to serve its embeddings");
  }
  if (!text::has_tokenizer(opened_.repository)) {
    throw error("{} has no tokenizer, so it cannot be served", name)
        .cure("add the model's tokenizer files to its folder");
  }
  opened_.options.reserve_for_requests = true;
  std::vector<std::string> names = options_.served_model_name;
  // The adapter of MODEL has set the default options. From here on it is served like any other.
  OpenedModel first = opened_;
  if (names.empty()) names = {options_.adapter.empty() ? name : options_.adapter};
  opened_.repository = opened_.repository.underneath().value_or(opened_.repository);
  opened_.adapter.reset();
  opened_.adapter_plan.reset();
  base_name_ = first.adapter ? opened_.repository.name() : names[0];
  if (first.adapter && std::ranges::count(names, base_name_) > 0) base_name_ += ":base";

  std::set<std::string> taken(names.begin(), names.end());
  taken.insert(base_name_);
  for (const LoraModule& module : options_.lora_modules) {
    if (!taken.insert(module.name).second)
      throw error("two models are named '{}'", module.name).cure("rename one in --lora-modules");
  }

  // Everything that can fail without the weights is checked before they are downloaded.
  const std::shared_ptr<ServedModel> own = describe_base();
  if (own) own->names = first.adapter ? std::vector{base_name_} : names;
  if (opened_.needs_download()) {
    check_rank_count(opened_.architecture.spec, options_.tensor_parallel_size);
    OpenedModel whole = opened_;
    if (first.adapter_plan) whole.served_adapter_bytes = first.adapter_plan->resident_bytes();
    for (const LoraModule& module : options_.lora_modules) {
      const OpenedModel adapted =
          opened_.with_other_adapter(module.path, /*applies_score_head=*/true);
      whole.served_adapter_bytes += adapted.adapter_plan->resident_bytes();
    }
    place_for_inference(whole);
    require_fit(whole, whole.plan(), whole.options);
  }
  opened_.read_headers();
  std::vector<PendingAdapter> pending_adapters;
  if (first.adapter) {
    first.read_headers();
    pending_adapters.push_back(check_adapter(first, names));
  }
  for (const LoraModule& module : options_.lora_modules)
    pending_adapters.push_back(check_adapter(module.path, {module.name}));
  for (const PendingAdapter& pending : pending_adapters)
    opened_.served_adapter_bytes += pending.bytes;

  base_ = std::make_unique<Model::State>(opened_, Model::State::Serving{options_.max_loras});
  plan_ = opened_.plan();
  const std::uint64_t spare = base_->spare_bytes;
  if (!base_->backend->capabilities().host_memory) {
    request_memory_ = std::make_shared<RequestMemory>(
        std::max(kMinRequestBytes,
                 base_->spare_host_bytes.value_or(memory_budget(options_.max_memory).value) / 2));
    adapter_budget_ = opened_.served_adapter_bytes + spare;
  } else {
    request_memory_ = std::make_shared<RequestMemory>(kMinRequestBytes + spare);
    adapter_budget_ =
        opened_.served_adapter_bytes + request_memory_->capacity() - kMinRequestBytes / 8 * 7;
  }
  responses_ = std::make_unique<server::ResponseStore>(request_memory_, options_.api_key.size());
  int kv_blocks = 0;
  for (const int blocks : base_->limits.cache.kv_blocks) kv_blocks = std::max(kv_blocks, blocks);
  dispatcher_ = std::make_unique<Dispatcher>(*base_->engine, kv_blocks,
                                             options_.max_num_seqs + options_.max_queued_seqs);
  for (PendingAdapter& pending : pending_adapters) models_.push_back(load(std::move(pending)));
  if (own) models_.insert(models_.begin() + (first.adapter ? 1 : 0), own);
  base_->info.load_seconds = clock.seconds();
}

Service::PendingAdapter Service::check_adapter(const OpenedModel& adapted,
                                               std::vector<std::string> names) {
  KBIT_CHECK(adapted.adapter_plan.has_value());
  AdapterPlan checked = *adapted.adapter_plan;
  for (const std::string& warning : checked.warnings) log::warning("{}: {}", names[0], warning);
  ServeOptions own = options_;
  own.chat_template_kwargs = adapted.options.chat_template_kwargs;
  auto model =
      std::make_shared<ServedModel>(adapted.repository, adapted.architecture, own, vocabularies_);
  model->names = std::move(names);
  if (model->tasks.empty()) {
    throw error("neither the adapter {} nor its base says how to pool", adapted.adapter->name())
        .cure("start the server with --pooling last or --pooling mean");
  }
  model->parent = base_name_;
  const std::uint64_t bytes = checked.resident_bytes();
  if (adapted.architecture.spec.head != opened_.architecture.spec.head)
    model->score_weight = take_score_weight(checked);
  return {std::move(model), std::move(checked), bytes};
}

Service::PendingAdapter Service::check_adapter(const std::string& path,
                                               std::vector<std::string> names) {
  return check_adapter(opened_.with_other_adapter(path, /*applies_score_head=*/true),
                       std::move(names));
}

std::shared_ptr<ServedModel> Service::describe_base() {
  const Architecture own(read_model_config(opened_.repository), &opened_.repository);
  if (opened_.resizing || own.spec.head != opened_.architecture.spec.head) return nullptr;
  auto model = std::make_shared<ServedModel>(opened_.repository, own, options_, vocabularies_);
  return model->tasks.empty() ? nullptr : model;
}

std::shared_ptr<const ServedModel> Service::load(PendingAdapter pending) {
  const std::shared_ptr<const EngineAdapter> made = dispatcher_->add_adapter(
      [&] { return *load_frozen_adapter(pending.plan, *plan_, *base_->backend, *base_->decoder); });
  // The reservation lasts until the last request that uses the adapter has finished.
  pending.model->adapter = {made.get(),
                            [made, room = std::move(pending.room)](const EngineAdapter*) {}};
  adapter_memory_.add(made, pending.bytes);
  return std::move(pending.model);
}

std::exception_ptr Service::failure() const {
  const std::optional<ranks::WorkerGroup>& workers = opened_.workers;
  const std::exception_ptr failure = dispatcher_->failure();
  return failure || !workers ? failure : workers->loss();
}

void Service::expect_end() const {
  if (const std::optional<ranks::WorkerGroup>& workers = opened_.workers) workers->expect_end();
}

Service::Models Service::models() const {
  const std::lock_guard lock(listing_);
  return models_;
}

std::shared_ptr<const ServedModel> Service::find(const std::string& name) const {
  const std::lock_guard lock(listing_);
  for (const auto& model : models_) {
    if (is_called(*model, name)) return model;
  }
  return nullptr;
}

void Service::load_adapter(const LoraModule& module, bool may_replace) {
  const std::lock_guard one_at_a_time(loading_);
  std::vector<std::string> names{module.name};
  if (const auto present = find(module.name)) {
    if (!present->adapter)
      throw error("'{}' is the name of the base model", module.name).cure("choose another");
    if (!may_replace) {
      throw error("an adapter named '{}' is loaded already", module.name)
          .cure("unload it first, or set load_inplace");
    }
    names = present->names;
  }
  PendingAdapter pending = check_adapter(module.path, names);
  const std::uint64_t taken = adapter_memory_.total();
  const std::uint64_t bytes = pending.bytes;
  if (const std::uint64_t room = adapter_budget_ - taken; bytes > room) {
    throw error("the adapter takes {}, but the budget leaves {}", format_bytes(bytes),
                format_bytes(room))
        .cure("unload another, or start the server with a smaller --kv-cache-memory-bytes");
  }
  // The memory plan covers only as many bytes as the adapters at start-up took.
  const std::uint64_t planned = opened_.served_adapter_bytes;
  if (base_->backend->capabilities().host_memory && taken + bytes > planned) {
    const std::uint64_t unplanned = std::min(bytes, taken + bytes - planned);
    responses_->make_room(unplanned);
    pending.room = request_memory_->set_aside(unplanned);
  }
  auto loaded = load(std::move(pending));
  {
    const std::lock_guard lock(listing_);
    const auto place = std::ranges::find_if(
        models_, [&](const auto& model) { return is_called(*model, module.name); });
    (place != models_.end() ? *place : models_.emplace_back()) = std::move(loaded);
  }
  dispatcher_->free_unused_adapters();
}

bool Service::unload_adapter(const std::string& name) {
  const std::lock_guard lock(listing_);
  const auto is_named = [&](const auto& model) {
    return model->adapter && is_called(*model, name);
  };
  // The base is not served beside an adapter that has resized it or replaced its head.
  if (std::ranges::all_of(models_, is_named)) {
    throw error("{} is the server's only model", name)
        .cure("load another adapter first, or replace this one with load_inplace");
  }
  const size_t count = std::erase_if(models_, is_named);
  dispatcher_->free_unused_adapters();
  return count > 0;
}

}  // namespace kbit
