#include "train/plan.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/log.h"
#include "base/strings.h"
#include "model/adapter/token_rows.h"
#include "model/families/tokenizer_classes.h"
#include "runtime/ranks/driver.h"
#include "text/output/output_syntax.h"
#include "train/head_training.h"
#include "train/placement.h"
#include "train/settings.h"

namespace kbit {
namespace {

constexpr int kDefaultMaxLength = 2048;

/// Returns the token budget that packing allows for each row of a batch.
std::int64_t packed_length(const TrainOptions& options, int limit,
                           const std::vector<std::int64_t>& lengths) {
  if (options.max_length != kWholeRows) return limit;
  // Batches of whole contexts could be far larger than the data calls for.
  return std::max<std::int64_t>(std::min(kDefaultMaxLength, limit), std::ranges::max(lengths));
}

/// Estimates the heap memory of a JSON value, with malloc's overhead.
std::uint64_t heap_bytes_of(const Json& json) {
  constexpr std::uint64_t kBytesPerNode = 128;
  std::uint64_t bytes = kBytesPerNode;
  if (json.is_string()) bytes += json.get_ref<const std::string&>().capacity();
  if (!json.is_structured()) return bytes;
  for (const Json& member : json) bytes += heap_bytes_of(member);
  return bytes;
}

train::AdapterShape shape_of(const AdapterPlan& adapter) {
  using enum AdapterTensor::Kind;
  train::AdapterShape shape{.has_dora = adapter.config.use_dora,
                            .has_dropout = adapter.config.dropout > 0};
  for (const AdapterTensor& tensor : adapter.tensors) {
    const ModuleId id = tensor.site.spec.id;
    shape.rank = std::max(shape.rank, tensor.rank);
    if (id.layer >= 0 && tensor.kind != a && tensor.kind != b) shape.is_unfused = true;
    if (id.name != ModuleName::head && tensor.tied_module != ModuleId{ModuleName::head}) continue;
    if (tensor.kind == weight && !tensor.is_in_base) shape.replaces_head = true;
    if (tensor.kind == a) shape.adapts_head = true;
  }
  return shape;
}

/// Whether a new adapter gives exactly the bits of the base model, until it is trained. DoRA,
/// trained copies of modules and an adapted head each change the arithmetic.
bool starts_as_base(const AdapterPlan& adapter) {
  return std::ranges::all_of(adapter.tensors, [](const AdapterTensor& tensor) {
    using enum AdapterTensor::Kind;
    return (tensor.kind == a || tensor.kind == b) && tensor.site.spec.id.layer >= 0;
  });
}

AdapterPlan adapter_to_train(const OpenedModel& opened, const LoadPlan& model,
                             const TrainOptions& options) {
  if (!options.use_peft || options.lora_r == 0) {
    throw error("{} asks to train the model's own weights, but {}",
                options.use_peft ? spell_options("--lora-r 0") : spell_options("--use-peft false"),
                model.quantization ? "quantized weights are frozen, since a small update would be "
                                     "rounded away"
                                   : "kbit trains only adapters")
        .cure(
            "leave it out to train a LoRA adapter; --lora-modules-to-save trains chosen modules "
            "in full");
  }
  if (opened.adapter_plan) return *opened.adapter_plan;
  return opened.adapter ? AdapterPlan::saved(model, *opened.adapter)
                        : AdapterPlan::fresh(model, lora_settings(options));
}

}  // namespace

int resolve_max_length(const OpenedModel& opened, const RowFormat& options) {
  const int most = opened.architecture.spec.max_positions;
  if (options.max_length == kWholeRows) return most;
  if (options.max_length > most) {
    throw error("rows of {} tokens are asked for, but the model was made for {} positions",
                options.max_length, most)
        .cure("allow {} tokens or fewer", most);
  }
  return options.max_length != 0 ? options.max_length : std::min(kDefaultMaxLength, most);
}

train::ModelText read_model_text(const OpenedModel& opened) {
  const text::TokenizerClass tokenizer_class = tokenizer_class_of(opened.repository);
  const auto tokenizer = text::Tokenizer::load(opened.repository, tokenizer_class);
  train::ModelText model{
      tokenizer,
      text::ChatFormat::load(opened.repository, tokenizer, opened.options, tokenizer_class),
      opened.generation_config().end_ids(), opened.options.allow_special_tokens};
  if (model.chat) {
    for (const TokenId id : text::syntax_stop_ids(*model.chat, *tokenizer)) {
      if (std::ranges::count(model.end_ids, id) == 0) model.end_ids.push_back(id);
    }
  }
  return model;
}

train::DataOptions data_options(const OpenedModel& opened, const RowOptions& options) {
  train::DataOptions sources;
  static_cast<RowFormat&>(sources) = options;
  sources.max_length = resolve_max_length(opened, options);
  sources.files = {options.data.begin(), options.data.end()};
  sources.datasets = options.datasets;
  sources.threads = opened.backend->info().threads;
  return sources;
}

void require_embeddings_for(std::span<const TokenId> ids, const OpenedModel& opened,
                            const text::Tokenizer& tokenizer) {
  const int vocabulary = opened.architecture.spec.vocab_size;
  const auto beyond = std::ranges::find_if(ids, [&](TokenId id) { return id >= vocabulary; });
  if (beyond == ids.end()) return;
  throw error("the data has the token '{}' (id {}), but the model has only {} embeddings",
              tokenizer.spelling(*beyond), *beyond, vocabulary)
      .cure("use the tokenizer that the model was made with");
}

train::TrainingData read_training_data(const OpenedModel& opened, const train::DataOptions& options,
                                       const train::ModelText& text) {
  train::TrainingData data = train::prepare_data(options, text);
  for (const std::string& notice : data.notices) log::warning("{}", notice);
  for (const train::Dataset* part : {&data.train, &data.held_out}) {
    for (const train::Example& example : part->examples)
      require_embeddings_for(example.ids, opened, *text.tokenizer);
  }
  return data;
}

train::MemoryNeeds needs_of(const train::TrainingData& data) {
  train::MemoryNeeds needs{.rows = 1};
  needs.data = data.held_out_rows.size();
  for (const train::Dataset* part : {&data.train, &data.held_out}) {
    for (const train::Example& example : part->examples) {
      // The example counts twice, to cover its index in the batches and malloc's overhead.
      needs.data +=
          2 * sizeof(example) + example.ids.size() * sizeof(TokenId) + example.ids.size() / 8;
      needs.longest_row = std::max(needs.longest_row, static_cast<int>(example.ids.size()));
    }
    for (const train::PromptRow& row : part->prompts)
      needs.data += heap_bytes_of(row.prompt) + heap_bytes_of(row.columns);
  }
  needs.tokens = needs.longest_row;
  return needs;
}

train::TrainingPlan make_training_plan(OpenedModel& opened, const TrainOptions& options,
                                       train::Method& method, const train::ModelText& text,
                                       double learning_rate, train::CompatVersion compat) {
  train::DataOptions sources = data_options(opened, options);
  sources.eval_files = {options.eval_data.begin(), options.eval_data.end()};
  sources.eval_fraction = options.eval_fraction;
  sources.seed = options.data_seed;
  sources.keeps_held_out_rows = !options.save_held_out.empty();
  sources.keeps_rows = !options.metric.empty();
  sources.compat = compat;
  method.choose_rows(opened, sources);
  if (!train::needs_score_head(sources.kind))
    opened.require_language_model(
        spell_options("be trained except by --method classify or reward"));
  train::TrainingData data = read_training_data(opened, sources, text);
  if (sources.keeps_held_out_rows && data.held_out_rows.empty()) {
    throw error("--save-held-out is given, but no rows are held out")
        .cure("add --eval-fraction or --eval-data");
  }
  if (train::needs_score_head(sources.kind)) {
    train::choose_score_head(opened, *text.tokenizer, data);
    train::mark_pooled_tokens(*opened.architecture.score_head, data);
  }
  method.accept_data(opened, data);
  train::BatchPlan batches = method.plan_batches(
      data.train, {.per_device_train_batch_size = options.per_device_train_batch_size,
                   .gradient_accumulation_steps = options.gradient_accumulation_steps,
                   .num_train_epochs = options.num_train_epochs,
                   .max_steps = options.max_steps == -1 ? 0 : options.max_steps,
                   .shuffle = options.shuffle,
                   .packing = options.packing,
                   .max_length = packed_length(options, sources.max_length, data.train.lengths()),
                   .seed = options.seed});
  train::LrSchedule schedule(schedule_options(options, learning_rate), batches.steps());
  const train::EvalSaveSchedule intervals(options, batches, !data.held_out.examples.empty());
  return {std::move(data), std::move(batches), std::move(schedule),
          intervals,       options.seed,       options.disable_dropout != true};
}

EvalPrompts make_eval_prompts(const OpenedModel& opened, const TrainOptions& options,
                              const train::ModelText& text, const train::TrainingPlan& plan) {
  constexpr int kAnswerTokens = 48;
  if (options.sample_answers < 0)
    throw error("--sample-answers is {}", options.sample_answers).cure("set it to 0 or more");
  const bool can_answer = plan.intervals.evaluations() > 0 && !opened.architecture.score_head;
  const int count = can_answer ? options.sample_answers : 0;
  return {plan.data.held_out,
          text,
          options.eos_token,
          opened.architecture.spec,
          {count, kAnswerTokens, count}};
}

train::MemoryNeeds needs_of_plan(const OpenedModel& opened, const train::Method& method,
                                 const train::TrainingPlan& plan, const EvalPrompts& samples) {
  // No machine holds a larger micro-batch, and its counts must fit in an int.
  constexpr std::int64_t kMaxTokens = 1 << 24;
  train::MemoryNeeds needs = needs_of(plan.data);
  needs.tokens = std::max<int>(needs.tokens, std::min(plan.batches.largest_tokens(), kMaxTokens));
  const int group = train::group_size(plan.data.train.kind);
  // This bounds the tokens that one data-parallel replica gets.
  needs.tokens =
      std::min<int>(needs.tokens, divide_up(needs.tokens, std::max(1, opened.data_parallel_size)) +
                                      group * needs.longest_row);
  needs.rows = static_cast<int>(std::min(group * plan.batches.largest_rows(), kMaxTokens));
  needs.shares_prompts = group > 1;
  needs.has_reference = method.needs_reference();
  needs.eval_kv_cache =
      samples.bytes(*opened.backend, opened.architecture.spec, opened.policy.compute());
  method.add_needs(opened, plan, needs);
  return needs;
}

LoadPlan plan_for_training(const OpenedModel& opened) {
  LoadPlan plan = opened.plan();
  // The training memory plan counts the adapter separately.
  plan.adapter_bytes = 0;
  for (ModulePlan& module : plan.modules) {
    module.format.dequantized = module.storage == Storage::int8 && plan.compute == Compute::float32;
  }
  return plan;
}

Error lack_of_training_memory(const TrainingMemory& memory) {
  return error("there is not enough memory: the smallest plan takes {}", train::describe(memory))
      .cure(
          "allow more memory; or lower {} or --lora-r, choose a paged --optim, --quant nf4 or a "
          "smaller model",
          memory.rollouts > 0 ? spell_options("--max-completion-length")
                              : spell_options("--max-length"));
}

void require_training_fit(const TrainingMemory& memory) {
  if (!memory.fits()) throw lack_of_training_memory(memory);
}

ResourcePlan::ResourcePlan(const OpenedModel& opened, const TrainOptions& options,
                           const train::OptimizerConfig& optimizer_config, train::MemoryNeeds needs,
                           const TrainedTokens& tokens)
    : model(plan_for_training(opened)), adapter(adapter_to_train(opened, model, options)) {
  add_token_rows(adapter, model, tokens.embedding, tokens.head);
  needs.shape = shape_of(adapter);
  copies_reference = needs.has_reference && (opened.adapter || !starts_as_base(adapter));
  for (const AdapterTensor& tensor : adapter.tensors) {
    if (tensor.is_in_base) continue;
    needs.adapter += tensor.size() * sizeof(float) *
                     (tensor.is_frozen   ? 1
                      : copies_reference ? 3
                                         : 2);
    if (tensor.is_frozen) continue;
    const bool is_table = tensor.site.spec.kind == ModuleKind::embedding && !tensor.is_lora();
    needs.optimizer += optimizer_config.state_bytes(tensor.size(), is_table);
  }
  // Temporary copies of the LoRA factors and allocator overhead were measured at up to 8%.
  needs.adapter += needs.adapter / 8;
  // Rank 0 holds the whole adapter, its own shard, and a message with another rank's shard.
  if (ranks::count_ranks(options, opened.data_parallel_size) > 1)
    needs.adapter += needs.adapter * 3 / 2;
  if (optimizer_config.is_paged) {
    needs.optimizer = std::min(needs.optimizer, train::Optimizer::kPagedResidentBytes);
  }
  if (options.gradient_checkpointing && !needs.checkpointed_layers) {
    needs.checkpointed_layers = *options.gradient_checkpointing ? model.spec.layers.size() : 0;
  }
  memory = train::place_for_training(opened, model, needs);
  opened.backend->note_plan(train::describe(memory));
  limits = {memory.pass_tokens, needs.rows, memory.recomputed_layers, memory.host.activations != 0};
  const int copies = opened.data_parallel_size;
  const std::int64_t step_rows =
      needs.rows * std::clamp<std::int64_t>(options.gradient_accumulation_steps, 1, copies);
  if (step_rows < copies) {
    model.warnings.push_back(format_message(
        "a step has at most {} for {} copies of the model, so some stay idle; a batch does not "
        "grow with the ranks, so make it larger, or lower --data-parallel-size",
        counted(step_rows, "row"), copies));
  }
}

TrainableModel::TrainableModel(const OpenedModel& opened, const ResourcePlan& plan,
                               const train::OptimizerConfig& optimizer_config,
                               const TrainOptions& options)
    : decoder(opened.load_decoder(plan.model, *opened.backend)),
      adapter(plan.adapter, plan.model, *opened.backend, /*is_trained=*/true, options.seed),
      optimizer(*opened.backend, optimizer_config, adapter.parameters(), options.output_dir) {
  decoder->prepare(adapter.modules());
  if (plan.copies_reference) {
    reference = snapshot_of(*adapter.modules());
    decoder->prepare(reference);
  }
  runner =
      ranks::make_micro_batch_runner(*opened.backend, *decoder, plan.model.compute, plan.limits);
}

}  // namespace kbit
