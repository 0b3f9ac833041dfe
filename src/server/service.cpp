#include "server/service.h"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "model/loading/sharding.h"
#include "runtime/memory_fit.h"
#include "runtime/model_state.h"
#include "text/tokenizer/formats/tokenizer_files.h"

namespace kbit {
namespace {

void check_parsers(const ServeOptions& options) {
  if (options.tool_call_parser != "auto" &&
      text::find_tool_syntax(options.tool_call_parser) == nullptr) {
    throw error("--tool-call-parser is '{}'", options.tool_call_parser)
        .cure("set it to auto, hermes, llama3_json, mistral or glm4");
  }
  if (!std::set<std::string>{"auto", "none", "qwen3", "deepseek_r1", "glm45"}.contains(
          options.reasoning_parser)) {
    throw error("--reasoning-parser is '{}'", options.reasoning_parser)
        .cure("set it to auto, none, qwen3, deepseek_r1 or glm45");
  }
}

bool is_called(const ServedModel& model, const std::string& name) {
  return std::ranges::count(model.names, name) > 0;
}

}  // namespace

struct Service::State {
  /// An adapter that has been checked, and whose weights are still in their file.
  struct PendingAdapter {
    std::shared_ptr<ServedModel> model;
    AdapterPlan plan;
    /// The adapter's reservation in the request memory, if it needs one.
    std::shared_ptr<void> room;
  };

  State(const std::string& name, const ServeOptions& given);

  /// `adapted` is the base with the adapter, and has planned it.
  PendingAdapter check_adapter(const OpenedModel& adapted, std::vector<std::string> names);
  std::shared_ptr<const ServedModel> load(PendingAdapter pending);
  /// The memory of all adapters that are still alive.
  std::uint64_t adapter_bytes();

  ServeOptions options;
  OpenedModel opened;
  std::string base_name;
  std::unique_ptr<Model::State> base;
  std::optional<LoadPlan> plan;
  std::shared_ptr<RequestMemory> request_memory;
  std::unique_ptr<Dispatcher> dispatcher;

  /// Held while an adapter loads. It guards the next three members.
  std::mutex loading;
  ServedVocabularies vocabularies;
  std::vector<std::pair<std::weak_ptr<const EngineAdapter>, std::uint64_t>> sizes;
  std::uint64_t adapter_budget = 0;

  mutable std::mutex listing;
  Models models;
};

Service::State::State(const std::string& name, const ServeOptions& given)
    : options(given), opened(name, given, QuantPolicy(given)) {
  const Stopwatch clock;
  check_parsers(options);
  if (!text::has_tokenizer(opened.repository)) {
    throw error("{} has no tokenizer, so it cannot be served", name)
        .cure("add the model's tokenizer files to its folder");
  }
  opened.options.reserve_for_requests = true;
  std::vector<std::string> names = options.served_model_name;
  // The adapter of MODEL has set the default options. From here on it is served like any other.
  OpenedModel first = opened;
  if (names.empty()) names = {options.adapter.empty() ? name : options.adapter};
  opened.repository = opened.repository.underneath().value_or(opened.repository);
  opened.adapter.reset();
  opened.adapter_plan.reset();
  base_name = first.adapter ? opened.repository.name() : names[0];
  if (first.adapter && std::ranges::count(names, base_name) > 0) base_name += ":base";

  std::set<std::string> taken(names.begin(), names.end());
  taken.insert(base_name);
  for (const LoraModule& module : options.lora_modules) {
    if (!taken.insert(module.name).second)
      throw error("two models are named '{}'", module.name).cure("rename one in --lora-modules");
  }

  // Everything that can fail without the weights is checked before they are downloaded.
  const auto own = std::make_shared<ServedModel>(opened.repository, options, vocabularies);
  own->names = first.adapter ? std::vector{base_name} : names;
  if (opened.needs_download()) {
    check_rank_count(opened.architecture.spec, options.tensor_parallel_size);
    const LoadPlan expected = opened.plan();
    OpenedModel whole = opened;
    if (first.adapter_plan) whole.served_adapter_bytes = first.adapter_plan->resident_bytes();
    for (const LoraModule& module : options.lora_modules) {
      const ModelFiles files = ModelFiles::with_adapter(opened.repository, module.path);
      whole.served_adapter_bytes += AdapterPlan::saved(expected, *files.adapter).resident_bytes();
    }
    require_fit(whole, whole.plan(), whole.options);
  }
  opened.read_headers();
  std::vector<PendingAdapter> pending_adapters;
  if (first.adapter) {
    first.read_headers();
    pending_adapters.push_back(check_adapter(first, names));
  }
  for (const LoraModule& module : options.lora_modules)
    pending_adapters.push_back(
        check_adapter(opened.with_other_adapter(module.path), {module.name}));
  for (const PendingAdapter& pending : pending_adapters)
    opened.served_adapter_bytes += pending.plan.resident_bytes();

  base = std::make_unique<Model::State>(opened, Model::State::Serving{options.max_loras});
  plan = opened.plan();
  const std::uint64_t spare = base->spare_bytes;
  if (!base->backend->capabilities().host_memory) {
    request_memory = std::make_shared<RequestMemory>(
        std::max(kLeastRequestBytes, memory_budget(options.max_memory).value / 2));
    adapter_budget = opened.served_adapter_bytes + spare;
  } else {
    request_memory = std::make_shared<RequestMemory>(kLeastRequestBytes + spare);
    adapter_budget =
        opened.served_adapter_bytes + request_memory->capacity() - kLeastRequestBytes / 8 * 7;
  }
  dispatcher = std::make_unique<Dispatcher>(*base->engine, std::ranges::max(base->limits.kv_blocks),
                                            options.max_num_seqs + options.max_queued_seqs);
  for (PendingAdapter& pending : pending_adapters) models.push_back(load(std::move(pending)));
  // A base that its adapter has resized is no longer the model of that name.
  if (!opened.resizing) models.insert(models.begin() + (first.adapter ? 1 : 0), own);
  base->info.load_seconds = clock.seconds();
}

Service::State::PendingAdapter Service::State::check_adapter(const OpenedModel& adapted,
                                                             std::vector<std::string> names) {
  KBIT_CHECK(adapted.adapter_plan.has_value());
  AdapterPlan checked = *adapted.adapter_plan;
  for (const std::string& warning : checked.warnings) log::warning("{}: {}", names[0], warning);
  ServeOptions own = options;
  own.chat_template_kwargs = adapted.options.chat_template_kwargs;
  auto model = std::make_shared<ServedModel>(adapted.repository, own, vocabularies);
  model->names = std::move(names);
  model->parent = base_name;
  return {std::move(model), std::move(checked)};
}

std::shared_ptr<const ServedModel> Service::State::load(PendingAdapter pending) {
  const std::shared_ptr<const EngineAdapter> made = dispatcher->add_adapter(
      [&] { return *load_frozen_adapter(pending.plan, *plan, *base->backend, *base->decoder); });
  // The reservation lasts until the last request that uses the adapter has finished.
  pending.model->adapter = {made.get(),
                            [made, room = std::move(pending.room)](const EngineAdapter*) {}};
  sizes.emplace_back(made, pending.plan.resident_bytes());
  return std::move(pending.model);
}

std::uint64_t Service::State::adapter_bytes() {
  std::erase_if(sizes, [](const auto& entry) { return entry.first.expired(); });
  std::uint64_t total = 0;
  for (const auto& [adapter, bytes] : sizes) total += bytes;
  return total;
}

Service::Service(const std::string& model, const ServeOptions& options)
    : state_(std::make_unique<State>(model, options)) {}

Service::~Service() = default;

const ModelInfo& Service::info() const {
  return state_->base->info;
}

Dispatcher& Service::dispatcher() const {
  return *state_->dispatcher;
}

const std::shared_ptr<RequestMemory>& Service::request_memory() const {
  return state_->request_memory;
}

std::exception_ptr Service::failure() const {
  const std::optional<ranks::WorkerGroup>& workers = state_->opened.workers;
  const std::exception_ptr failure = dispatcher().failure();
  return failure || !workers ? failure : workers->loss();
}

void Service::expect_end() const {
  if (const std::optional<ranks::WorkerGroup>& workers = state_->opened.workers)
    workers->expect_end();
}

Service::Models Service::models() const {
  const std::lock_guard lock(state_->listing);
  return state_->models;
}

std::shared_ptr<const ServedModel> Service::find(const std::string& name) const {
  const std::lock_guard lock(state_->listing);
  for (const auto& model : state_->models) {
    if (is_called(*model, name)) return model;
  }
  return nullptr;
}

void Service::load_adapter(const LoraModule& module, bool may_replace) {
  State& state = *state_;
  const std::lock_guard one_at_a_time(state.loading);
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
  State::PendingAdapter pending =
      state.check_adapter(state.opened.with_other_adapter(module.path), names);
  const std::uint64_t taken = state.adapter_bytes();
  const std::uint64_t bytes = pending.plan.resident_bytes();
  if (const std::uint64_t room = state.adapter_budget - taken; bytes > room) {
    throw error("the adapter takes {}, but the budget leaves {}", format_bytes(bytes),
                format_bytes(room))
        .cure("unload another, or start the server with a smaller --kv-cache-memory-bytes");
  }
  // The memory plan covers only as many bytes as the adapters at start-up took.
  const std::uint64_t planned = state.opened.served_adapter_bytes;
  if (state.base->backend->capabilities().host_memory && taken + bytes > planned)
    pending.room = state.request_memory->set_aside(std::min(bytes, taken + bytes - planned));
  auto loaded = state.load(std::move(pending));
  {
    const std::lock_guard lock(state.listing);
    const auto place = std::ranges::find_if(
        state.models, [&](const auto& model) { return is_called(*model, module.name); });
    (place != state.models.end() ? *place : state.models.emplace_back()) = std::move(loaded);
  }
  state.dispatcher->free_unused_adapters();
}

bool Service::unload_adapter(const std::string& name) {
  const std::lock_guard lock(state_->listing);
  const size_t count = std::erase_if(
      state_->models, [&](const auto& model) { return model->adapter && is_called(*model, name); });
  state_->dispatcher->free_unused_adapters();
  return count > 0;
}

}  // namespace kbit
