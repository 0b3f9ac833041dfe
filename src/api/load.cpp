#include <algorithm>

#include <fmt/format.h>

#include "api/state.h"
#include "backend/devices.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/strings.h"
#include "formats/weight_files.h"
#include "model/loader.h"
#include "model/memory_plan.h"

namespace kbit {
namespace {

std::optional<Config> read_generation_config(const Repository& repository) {
  const std::optional<fs::path> path = repository.find("generation_config.json");
  return path ? std::optional(Config::read(*path)) : std::nullopt;
}

void warn_of_unused(const LoadPlan& plan) {
  if (plan.unused.empty()) return;
  const auto shown = std::span(plan.unused).first(std::min<size_t>(plan.unused.size(), 5));
  log::warning("config.json has no use for {} of the checkpoint's tensors: {}{}",
               plan.unused.size(), fmt::join(shown, ", "),
               shown.size() < plan.unused.size() ? ", ..." : "");
}

}  // namespace

Model::State::State(const Repository& repository, const Config& config)
    : generation(config, read_generation_config(repository)) {}

Model Model::load(const std::string& model, const LoadOptions& options) {
  // Whatever can be refused is refused before the weights are fetched.
  const Stopwatch clock;
  const Policy policy(options);
  std::unique_ptr<Backend> backend = open_device(options.device, options.threads);
  const Repository repository = Repository::open(model, options.revision);
  const Config config = Config::read(repository.require("config.json"));
  const Architecture architecture(config);
  auto state = std::make_unique<State>(repository, config);
  if (!policy.dummy_weights() || repository.has("tokenizer.json")) {
    state->tokenizer = Tokenizer(std::make_shared<Tokenizer::State>(repository, options));
  }

  const LoadPlan plan = make_plan(
      architecture, policy.dummy_weights() ? TensorIndex() : read_weights(repository), policy);
  warn_of_unused(plan);
  const Choice<std::uint64_t> budget = memory_budget(options.max_memory);
  const MemoryPlan memory = plan_memory(plan, *backend, options, budget);
  if (options.max_model_len == 0 && memory.context < plan.spec.max_positions) {
    log::info("the context is {} tokens, not the model's {}, to fit in {} ({})", memory.context,
              plan.spec.max_positions, format_bytes(budget.value), budget.reason);
  }

  state->limits = {memory.context,
                   {memory.cache_pages, options.max_num_batched_tokens, options.max_num_seqs}};
  state->decoder = std::make_unique<Decoder>(plan.spec, load_parameters(plan, *backend),
                                             std::make_shared<SingleRank>());
  state->engine = std::make_unique<Engine>(*backend, *state->decoder, plan.compute, state->limits);
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.kind != ModuleKind::linear) continue;
    state->step_bytes += resident_bytes(plan, module, *backend);
    if (module.spec.id.role != Role::head)
      state->layer_weights += module.spec.rows * module.spec.cols;
  }

  const DeviceInfo device = backend->info();
  const std::optional<Storage> quant = policy.quant();
  state->backend = std::move(backend);
  state->info = {.family = plan.family,
                 .quant = std::string(quant ? name_of(*quant) : "none"),
                 .double_quant = plan.double_quant,
                 .dtype = std::string(name_of(plan.dtype)),
                 .compute_dtype = options.compute_dtype,
                 .device = device.device,
                 .isa = device.isa,
                 .threads = device.threads,
                 .parameters = plan.parameters(),
                 .memory_bytes = memory.weight_bytes,
                 .context = memory.context,
                 .vocab_size = plan.spec.vocab_size,
                 .load_seconds = clock.seconds()};
  return Model(std::move(state));
}

Model::Model(std::unique_ptr<State> state) : state_(std::move(state)) {}
Model::Model(Model&& other) noexcept = default;
Model& Model::operator=(Model&& other) noexcept = default;
Model::~Model() = default;

const ModelInfo& Model::info() const {
  return state_->info;
}

const Tokenizer& Model::tokenizer() const {
  const std::optional<Tokenizer>& tokenizer = state_->tokenizer;
  if (!tokenizer) {
    throw error("the model has no tokenizer.json, so it cannot read or write text")
        .cure("add the model's tokenizer files to its folder");
  }
  return *tokenizer;
}

}  // namespace kbit
