#include "runtime/opened_model.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/cuda/assumed_device.h"
#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "formats/weight_files.h"
#include "model/adapter/saved_head.h"
#include "model/loading/checkpoint.h"
#include "model/loading/loader.h"
#include "model/loading/memory_plan.h"
#include "model/loading/placement.h"
#include "model/loading/sharding.h"
#include "runtime/devices.h"
#include "runtime/placement_search.h"
#include "text/chat/chat_templates.h"

namespace kbit {

OpenedModel::OpenedModel(const std::string& model, const LoadOptions& given,
                         QuantPolicy checked_policy, DefaultQuant default_quant)
    : ModelFiles(open(model, given)),
      options(given),
      policy(std::move(checked_policy)),
      backend(open_device_for(given)),
      config(read_model_config(repository)),
      architecture(config, &repository),
      adapter_base(adapter ? AdapterBase::read(*adapter) : AdapterBase()),
      given_template_kwargs_(given.chat_template_kwargs) {
  if (adapter) resizing = VocabResize::of(*adapter, architecture);
  if (resizing) {
    config = resizing->applied_to(config);
    architecture.spec = architecture.family.spec_of(config, &repository);
  }
  use_adapters_head();
  round_as(adapter_base);
  if (adapter_base.weights) {
    options = adapter_base.as_defaults_for(given, architecture);
    policy = QuantPolicy(options);
  }
  if (default_quant == DefaultQuant::none) policy.default_to_none();
  if (default_quant == DefaultQuant::nf4_unless_merged && architecture.is_merged &&
      !architecture.quantized && policy.quantization() && policy.default_to_none()) {
    log::info("note: a merged model stays unquantized, unless --quant is given");
  }
  if (!adapter_base.weights) default_to_merged_grid();
  for (const std::string& note : policy.notes()) log::info("note: {}", note);
  if (!backend->capabilities().host_memory) {
    placement = requested_placement(options, architecture.spec);
    options.max_num_batched_tokens = affordable_batch_tokens(architecture.spec, options, *backend);
  } else if (options.gpu_layers >= 0 || options.cpu_moe || options.n_cpu_moe ||
             options.max_host_memory != 0) {
    log::info(
        "note: --gpu-layers, --cpu-moe, --n-cpu-moe and --max-host-memory have no effect on a CPU");
  }
  // An adapter for another model is refused before that model is fetched.
  if (adapter && needs_download()) adapter_plan = checked_adapter(*this, plan());
}

// A merged model defaults to the quantization of its base. Any other grid would quantize it a
// second time, and add a second quantization error.
void OpenedModel::default_to_merged_grid() {
  const Quantization& base = architecture.merged_base;
  const std::optional<Quantization>& asked = policy.quantization();
  if (!architecture.is_merged || architecture.quantized || !asked || asked->storage != base.storage)
    return;
  if (base.method != QuantMethod::plain && !options.quant_search) options.quant_search = true;
  const bool is_default = is_four_bit(base.storage) && base.block_size == Quantization().block_size;
  if (!is_default && !options.quant_block_size) options.quant_block_size = base.block_size;
  policy = QuantPolicy(options);
}

OpenedModel OpenedModel::with_other_adapter(const std::string& path,
                                            bool applies_score_head) const {
  if (resizing) {
    throw error("the adapter {} has resized its base's vocabulary, so no other can share that base",
                resizing->adapter().name())
        .cure("load the base by itself");
  }
  OpenedModel other = *this;
  const Repository base = repository.underneath().value_or(repository);
  static_cast<ModelFiles&>(other) =
      path.empty() ? ModelFiles{base.name(), base} : with_adapter(base, path);
  other.adapter_base = other.adapter ? AdapterBase::read(*other.adapter) : AdapterBase();
  other.options.adapter = path;
  other.options.chat_template_kwargs =
      other.adapter_base.template_kwargs_with(given_template_kwargs_);
  other.adapter_plan.reset();
  other.use_adapters_head();
  const bool brings_head = other.config_without_head_.has_value();
  if (other.architecture.spec.head != architecture.spec.head &&
      !(applies_score_head && brings_head)) {
    throw error("{} has another head than {}, so the two cannot share a loaded model", other.name,
                name)
        .cure("load it by itself");
  }
  other.plan_adapter();
  return other;
}

void OpenedModel::use_adapters_head() {
  if (config_without_head_) {
    config = *std::exchange(config_without_head_, std::nullopt);
    architecture.spec = architecture.family.spec_of(config, &repository);
    architecture.score_head = ScoreHead::of(config, architecture.family);
  }
  if (!adapter) return;
  if (const auto head = saved_score_head(*adapter, adapter_base, config, architecture.family))
    set_score_head(*head);
}

void OpenedModel::set_score_head(const ScoreHead& head) {
  if (!config_without_head_) config_without_head_ = config;
  config = head.applied_to(*config_without_head_, architecture.family);
  architecture.spec = architecture.family.spec_of(config, &repository);
  architecture.score_head = head;
  if (adapter_plan) plan_adapter();
}

void OpenedModel::require_language_model(std::string_view purpose) const {
  if (architecture.is_embedding_model()) {
    throw error("{} is an embedding model, without an LM head, so it cannot {}", name, purpose)
        .cure("use a language model; this one only embeds texts");
  }
  if (!architecture.score_head) return;
  throw error("{} is a {}, with a score head in place of the LM head, so it cannot {}",
              adapter ? adapter->name() : name,
              architecture.score_head->outputs() == 1 ? "reward model" : "classifier", purpose)
      .cure("use a language model; this one only classifies or scores texts");
}

void OpenedModel::ignore_tensor_parallelism() {
  if (std::exchange(options.tensor_parallel_size, 1) != 1)
    log::info("note: --tensor-parallel-size has no effect here");
}

void OpenedModel::start_ranks() {
  if (options.assume_gpu_memory != 0) throw cuda::assumed_gpu_error();
  check_rank_count(architecture.spec, options.tensor_parallel_size);
  if (ranks::count_ranks(options, data_parallel_size) > 1)
    workers.emplace(options, data_parallel_size, backend);
}

std::unique_ptr<Decoder> OpenedModel::load_decoder(const LoadPlan& plan, Backend& device) const {
  if (workers)
    return workers->load(repository, resizing ? &resizing->adapter() : nullptr,
                         config_without_head_ ? &*architecture.score_head : nullptr, config, plan,
                         policy.dummy_weights(), device);
  const auto is_dequantized = [](const ModulePlan& module) { return module.format.dequantized; };
  const bool can_share = loaded != nullptr && std::ranges::none_of(plan.modules, is_dequantized);
  return std::make_unique<Decoder>(plan.spec,
                                   can_share ? loaded->parameters() : load_parameters(plan, device),
                                   std::make_shared<SingleRank>());
}

bool OpenedModel::needs_download() const {
  return !policy.dummy_weights() && !weights_are_local(repository);
}

void OpenedModel::read_headers() {
  if (loaded != nullptr) return;
  if (!policy.dummy_weights()) tensors = read_model_tensors(repository);
  if (tensors && resizing) resizing->apply_to(*tensors);
  plan_adapter();
}

void OpenedModel::plan_adapter() {
  if (!adapter) return;
  adapter_plan.reset();
  adapter_plan = checked_adapter(*this, plan());
}

AdapterPlan OpenedModel::checked_adapter(const ModelFiles& files, const LoadPlan& base) const {
  AdapterPlan checked = AdapterPlan::saved(base, *files.adapter);
  for (std::string& warning :
       check_base(*files.adapter, checked, files.base_choice, as_base(base), repository))
    checked.warnings.push_back(std::move(warning));
  return checked;
}

void OpenedModel::round_as(const AdapterBase& base) {
  if (base.rounds_to_nearest &&
      architecture.merged_adapters == std::vector<std::string>{kUnknownAdapter})
    architecture.has_merged_update = false;
}

bool OpenedModel::takes_plain_text() const {
  if (architecture.score_head) return architecture.score_head->input != ScoreHead::Input::chat;
  return adapter ? adapter_base.is_for_plain_text : config.flag(kPlainTextKey);
}

Inputs OpenedModel::inputs(const std::vector<std::string>& others) const {
  Inputs all = paths();
  all.insert(all.end(), others.begin(), others.end());
  all.emplace_back(options.quantization_config);
  if (!text::is_inline_template(options.chat_template)) all.emplace_back(options.chat_template);
  return all;
}

LoadPlan OpenedModel::plan(const QuantPolicy& under, StoredModules stored) const {
  LoadPlan plan = make_plan(architecture, tensors ? &*tensors : nullptr, under, stored);
  assign_rank(plan, 0, options.tensor_parallel_size);
  place(plan, placement);
  plan.adapter_bytes = served_adapter_bytes;
  if (adapter_plan) {
    plan.adapter_bytes += adapter_plan->resident_bytes();
    for (const std::string& warning : adapter_plan->warnings) plan.warnings.push_back(warning);
  }
  if (tensors || under.dummy_weights()) return plan;
  // The embedding will be in a file, where it can stay.
  ModulePlan& embedding = plan.modules.front();
  embedding.weight = StoredTensor{.dtype = architecture.dtype.value_or(embedding.dtype)};
  return plan;
}

int OpenedModel::host_threads() const {
  return options.threads > 0 ? options.threads : default_threads().value;
}

Choice<std::uint64_t> OpenedModel::budget() const {
  Choice<std::uint64_t> whole = whole_budget();
  if (draft_model_bytes == 0) return whole;
  return {whole.value - std::min(whole.value, draft_model_bytes),
          fmt::format("{}, less {} for the draft model", whole.reason,
                      format_bytes(draft_model_bytes))};
}

Choice<std::uint64_t> OpenedModel::host_budget() const {
  if (backend->capabilities().host_memory) return {};
  Choice<std::uint64_t> available = memory_budget(0);
  // Plans count the weights, which have been taken from the available memory already.
  if (loaded != nullptr) available.value += offloaded_bytes(plan(), *backend);
  // A GPU that is only assumed may be in another machine, with more memory than this one.
  const std::uint64_t given = options.max_host_memory;
  if (given == 0 || (given > available.value && options.assume_gpu_memory == 0)) return available;
  return {given, spell_options("--max-host-memory")};
}

Choice<std::uint64_t> OpenedModel::whole_budget() const {
  Choice<std::uint64_t> whole =
      workers ? workers->budget()
              : ranks::budget_of_rank(*backend, options.max_memory,
                                      ranks::count_ranks(options, data_parallel_size));
  if (options.assume_gpu_memory != 0 && whole.value != options.max_memory)
    whole.reason = spell_options("--assume-gpu-memory, less what the driver takes");
  if (loaded != nullptr && !workers && whole.value != options.max_memory) {
    // Plans count the weights, which have been taken from the free memory already.
    const LoadPlan whole_plan = plan();
    for (const ModulePlan& module : whole_plan.modules)
      whole.value += resident_bytes(whole_plan, module, *backend);
    if (options.max_memory != 0) whole.value = std::min(whole.value, options.max_memory);
  }
  if (!options.gpu_memory_utilization || backend->capabilities().host_memory) return whole;
  const auto allowed = static_cast<std::uint64_t>(
      static_cast<double>(backend->memory_budget(0).value) * *options.gpu_memory_utilization);
  if (allowed < whole.value)
    return {allowed, spell_options("--gpu-memory-utilization of the GPU's free memory")};
  return whole;
}

GenerationConfig read_generation_config(const Repository& repository) {
  return {read_model_config(repository), find_generation_config(repository)};
}

ModelInfo OpenedModel::describe(const LoadPlan& plan, const MemoryEstimate& memory) const {
  const DeviceInfo device = backend->info();
  const std::optional<Quantization>& how = plan.quantization;
  const std::optional<ScoreHead>& head = architecture.score_head;
  const auto sizes = adapter_plan ? adapter_plan->parameter_sizes() : std::vector<std::int64_t>();
  return {.family = std::string(plan.family->model_type),
          .quant = plan.quant_name(),
          .double_quant = how && how->double_quant,
          .encoder = std::string(name_of(how.value_or(Quantization()).method)),
          .dtype = std::string(name_of(plan.dtype.value)),
          .dtype_reason = plan.dtype.reason,
          .compute_dtype = std::string(name_of(plan.compute)),
          .device = device.device,
          .isa = device.isa,
          .threads = device.threads,
          .tensor_parallel_size = plan.ranks,
          .data_parallel_size = data_parallel_size,
          .parameters = plan.parameters(),
          .adapter = adapter ? adapter->name() : "",
          .adapter_parameters = std::reduce(sizes.begin(), sizes.end()),
          .memory_bytes = memory.weights,
          .gpu_layers = backend->capabilities().host_memory
                            ? 0
                            : static_cast<int>(plan.spec.layers.size()) - plan.placement.cpu_layers,
          .n_cpu_moe = plan.placement.cpu_moe_layers,
          .offloaded_bytes = offloaded_bytes(plan, *backend),
          .context = memory.fitting_context,
          .vocab_size = plan.spec.vocab_size,
          .takes_plain_text = takes_plain_text(),
          .labels = head ? head->labels : std::vector<std::string>(),
          .problem_type = head ? std::string(name_of(head->problem_type)) : ""};
}

// The fingerprint is that of the checkpoint's own files, whichever head the model is given. That of
// a resized model leaves the head out anyway.
Fingerprint OpenedModel::fingerprint(const LoadPlan& plan) const {
  const Config& own = config_without_head_ ? *config_without_head_ : config;
  if (!config_without_head_ || resizing || !tensors)
    return Fingerprint::of(own, architecture, plan, resizing.has_value());
  return Fingerprint::of(own, architecture,
                         make_plan(Architecture(own, &repository), &*tensors, policy), false);
}

AdapterBase OpenedModel::as_base(const LoadPlan& plan) const {
  const Quantization how = plan.quantization.value_or(Quantization());
  const bool is_other_format = plan.format && !is_bitsandbytes(how.storage);
  return {repository.absolute_name(),
          repository.commit().value_or(""),
          policy.weight_options(how.storage == Storage::other ? std::nullopt : plan.quantization),
          options.chat_template_kwargs,
          fingerprint(plan),
          how.method,
          /*rounds_to_nearest=*/!architecture.merged_adapters.empty() &&
              !architecture.has_merged_update,
          is_other_format ? plan.quant_name() : "",
          plan.format && plan.format->has_folded_scales()};
}

std::string describe_placement(const ModelInfo& info) {
  if (info.offloaded_bytes == 0) return "";
  return format_message(
      "{} of weights stay in host memory, as with --gpu-layers {}{}",
      format_bytes(info.offloaded_bytes), info.gpu_layers,
      info.n_cpu_moe != 0 ? format_message(" and --n-cpu-moe {}", info.n_cpu_moe) : "");
}

void log_warnings(const LoadPlan& plan) {
  for (const std::string& warning : plan.warnings) log::warning("{}", warning);
}

}  // namespace kbit
