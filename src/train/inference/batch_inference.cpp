// Batch inference reads the data twice: once to check, count and hash its rows, and once to run
// them. Only a window of rows is in memory, from the first unwritten one on.
#include "kbit/batch_inference.h"

#include <algorithm>
#include <array>
#include <deque>
#include <random>
#include <span>
#include <utility>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/json_numbers.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/random.h"
#include "base/strings.h"
#include "model/digest.h"
#include "train/data/data_record.h"
#include "train/data/prompt_stream.h"
#include "train/inference/output_columns.h"
#include "train/inference/resumable_output.h"
#include "train/inference/row_runner.h"

namespace kbit::train {
namespace {

constexpr const char* kErrorColumn = "generation_error";

std::uint64_t mixed_with_text(std::uint64_t digest, std::string_view text) {
  return mixed_with(mix_bits(digest + text.size()), std::as_bytes(std::span(text)));
}

std::string fault_of(const StreamedPrompt& row, std::string_view fault) {
  return fmt::format("line {} of {}: {}", row.line, fs::path(row.file).filename().string(), fault);
}

void refuse_other_formats(const fs::path& output) {
  constexpr std::array<std::string_view, 16> kExtensions{
      ".csv", ".tsv",  ".json", ".parquet", ".arrow", ".feather", ".xlsx", ".xls",
      ".xml", ".yaml", ".yml",  ".gz",      ".zst",   ".bz2",     ".xz",   ".zip"};
  const std::string extension = ascii_lower(output.extension().string());
  if (std::ranges::count(kExtensions, extension) == 0) return;
  throw error("{} is named as a {} file, but batch inference writes plain JSON Lines",
              output.string(), extension)
      .cure("give a name that ends in .jsonl");
}

/// Warns if the adapter's run built its prompts with options that this run lacks.
void warn_of_missing_prompt_options(const OpenedModel& opened,
                                    const BatchInferenceOptions& options) {
  const std::optional<fs::path> file =
      opened.adapter ? opened.adapter->find(kDataRecordFile) : std::nullopt;
  // Each of `datasets` may have these options of its own.
  if (!file || !options.datasets.empty()) return;
  std::vector<std::string> used;
  try {
    used = DataRecord::read(*file).private_options;
  } catch (const Error& fault) {
    log::warning("{}", fault.what());
  }
  std::vector<std::string> missing;
  if (options.prompt_template.empty() && std::ranges::count(used, "prompt_template") > 0)
    missing.emplace_back(spell_options("--prompt-template"));
  if (options.system.empty() && std::ranges::count(used, "system") > 0)
    missing.emplace_back(spell_options("--system"));
  if (missing.empty()) return;
  log::warning(
      "the adapter was trained with {}; give the same again, or its prompts may differ from those "
      "of training",
      fmt::format("{}", fmt::join(missing, " and ")));
}

/// Whether prompts that are texts go to the model as they are, and not as a user's message.
bool takes_raw_prompts(const Model::State& model, const BatchInferenceOptions& options) {
  if (options.raw || (!options.response_template.empty() && options.system.empty())) return true;
  if (model.require_tokenizer().has_chat_template())
    return options.detects_raw && model.info.takes_plain_text;
  if (options.system.empty()) return true;
  throw error("--system needs a chat template, and the model has none")
      .cure("give one with --chat-template, or leave out --system");
}

/// The properties of the model that its outputs depend on.
Json model_settings(const Model::State& model) {
  const OpenedModel& opened = *model.source;
  const LoadOptions& load = opened.options;
  const ModelInfo& info = model.info;
  const bool has_chat = model.require_tokenizer().has_chat_template();
  const std::string source = has_chat ? model.require_chat().template_source() : "";
  return {{"model", model_digest(opened.plan())},
          {"adapter", opened.adapter_plan ? opened.adapter_plan->digest() : ""},
          {"quantization", fmt::format("{} {} {}", info.quant, info.double_quant, info.encoder)},
          {"int8_threshold", load.int8_threshold ? Json(*load.int8_threshold) : Json()},
          {"dtype", info.dtype},
          {"compute_dtype", info.compute_dtype},
          {"kv_cache_dtype", load.kv_cache_dtype},
          {"max_model_len", load.max_model_len},
          {"chat_template", mixed_with_text(mixed_with_text(0, source), load.chat_template_kwargs)},
          {"allow_special_tokens", load.allow_special_tokens}};
}

class BatchJob {
 public:
  BatchJob(Model::State& model, const BatchInferenceOptions& options, ResumableOutput& output)
      : options_(options),
        output_(output),
        runner_(make_row_runner(model, options.generation)),
        is_raw_(takes_raw_prompts(model, options)),
        is_classifier_(!model.info.labels.empty()),
        failed_columns_(runner_->failed_columns()),
        columns_(options.rename_columns),
        settings_(model_settings(model)) {
    failed_columns_[kErrorColumn] = nullptr;
    columns_.reserve_names_of(failed_columns_);
    settings_.update(runner_->settings());
  }

  BatchInferenceResult run() {
    DataOptions data;
    static_cast<RowFormat&>(data) = options_;
    data.raw = is_raw_;
    data.files = {options_.data.begin(), options_.data.end()};
    data.datasets = options_.datasets;
    data.kind = is_classifier_ ? RowKind::classes : RowKind::prompts;
    PromptStream stream(std::move(data));
    const std::int64_t rows = survey(stream);
    std::random_device entropy;
    seed_ = output_.begin(
        settings_, options_.generation.seed.value_or(std::uint64_t{entropy()} << 32 | entropy()));

    const Stopwatch clock;
    stream.read([&](StreamedPrompt row) { add(std::move(row), rows); });
    while (!window_.empty()) advance();
    progress_.reset();
    output_.finish();
    if (result_.rows != rows)
      throw error("the data changed during the run").cure("run it again with --overwrite");
    if (cut_answers_ > 0) {
      log::info(
          "note: {} of {} answers reached the limit of --max-tokens, and have the finish_reason "
          "length{}",
          cut_answers_, rows - result_.failed_rows,
          options_.generation.response_format.empty() ? "" : "; their JSON may be incomplete");
    }
    result_.seconds = clock.seconds();
    return result_;
  }

 private:
  /// A row that is not written yet.
  struct Line {
    std::string text;
    bool is_whole = false;
  };

  /// Checks the rows, records their digest, and returns their number.
  std::int64_t survey(PromptStream& stream) {
    std::int64_t rows = 0;
    std::int64_t bad = 0;
    std::string first_fault;
    std::string first_cure;
    std::uint64_t digest = 0;
    stream.read([&](StreamedPrompt row) {
      check_interrupt();
      ++rows;
      if (row.fault && bad++ == 0) {
        first_fault = fault_of(row, row.fault->cause());
        first_cure = row.fault->cure();
      }
      columns_.observe(row.row);
      digest = mixed_with_text(digest, start_of_line(row));
      digest = mixed_with_text(digest, dump_json(prompt_of(std::move(row.prompt))));
    });
    columns_.warn_of_unused_renames();
    const double allowed = options_.max_bad_fraction
                               ? *options_.max_bad_fraction * static_cast<double>(rows)
                               : std::max(4.0, 0.01 * static_cast<double>(rows));
    if (bad > 0 && (bad == rows || static_cast<double>(bad) > allowed)) {
      throw error("{} of {} cannot be read, the first at {}", bad, counted(rows, "row"),
                  first_fault)
          .cure("{}{}", first_cure.empty() ? "fix them" : first_cure,
                bad == rows ? "" : spell_options(", or raise --max-bad-fraction"));
    }
    settings_["rows or prompts"] = digest;
    return rows;
  }

  Json prompt_of(Json prompt) const {
    if (!prompt.is_string() || is_raw_) return prompt;
    Json messages = Json::array();
    if (!options_.system.empty())
      messages.push_back({{"role", "system"}, {"content", options_.system}});
    messages.push_back({{"role", "user"}, {"content", std::move(prompt)}});
    return {{"messages", std::move(messages)}};
  }

  /// Returns the row's output line up to the columns that are added.
  std::string start_of_line(const StreamedPrompt& row) const {
    const Json columns = columns_.of(row);
    std::string text = dump_json(columns);
    text.pop_back();
    return columns.empty() ? text : text + ',';
  }

  void add(StreamedPrompt row, std::int64_t rows) {
    check_interrupt();
    const std::int64_t index = result_.rows++;
    std::string start = start_of_line(row);
    if (const std::optional<std::string> line = output_.earlier_line(start)) {
      written_ = ++result_.resumed_rows;
      if (line->find(fmt::format(R"(,"{}":)", kErrorColumn), start.size()) != std::string::npos)
        ++result_.failed_rows;
      if (line->ends_with(R"("finish_reason":"length"})")) ++cut_answers_;
      return;
    }
    if (!progress_) {
      if (index > 0) log::info("resuming after {} of {}", index, counted(rows, "row"));
      progress_.emplace("rows", rows, Progress::Unit::items, index);
    }
    window_.push_back({std::move(start)});
    try {
      if (!row.fault)
        runner_->submit(index, prompt_of(std::move(row.prompt)), mix_bits(seed_) + index);
    } catch (const Error& fault) {
      row.fault = fault;
    }
    if (row.fault) fail(index, fault_of(row, row.fault->what()));

    // Some rows wait in the engine, so that its batch is always full. The window lets short answers
    // pass a long one, which holds up the writing.
    const auto batch = static_cast<size_t>(options_.max_num_seqs);
    constexpr size_t kBatchesInWindow = 64;
    while (runner_->unfinished() >= 2 * batch || window_.size() >= kBatchesInWindow * batch)
      advance();
  }

  void fail(std::int64_t index, const std::string& reason) {
    constexpr int kShownFaults = 5;
    if (result_.failed_rows++ < kShownFaults) log::warning("{}", reason);
    Json columns = failed_columns_;
    columns[kErrorColumn] = reason;
    complete(index, columns);
  }

  void complete(std::int64_t index, const Json& columns) {
    Line& line = window_[index - written_];
    line.text += dump_json(columns).substr(1) + '\n';
    line.is_whole = true;
    if (columns.value("finish_reason", Json()) == "length") ++cut_answers_;
  }

  /// Runs one step, and writes the rows that no unfinished one precedes.
  void advance() {
    check_interrupt();
    if (runner_->unfinished() > 0) {
      result_.generated_tokens +=
          runner_->step([&](std::int64_t index, const Json& columns) { complete(index, columns); });
    }
    std::string lines;
    for (; !window_.empty() && window_.front().is_whole; ++written_) {
      lines += window_.front().text;
      window_.pop_front();
    }
    if (!lines.empty()) output_.append(lines);
    progress_->set(written_);
  }

  const BatchInferenceOptions& options_;
  ResumableOutput& output_;
  std::unique_ptr<RowRunner> runner_;
  bool is_raw_;
  bool is_classifier_;
  Json failed_columns_;
  OutputColumns columns_;
  Json settings_;
  std::uint64_t seed_ = 0;
  std::deque<Line> window_;
  std::int64_t written_ = 0;
  std::int64_t cut_answers_ = 0;
  std::optional<Progress> progress_;
  BatchInferenceResult result_;
};

}  // namespace
}  // namespace kbit::train

namespace kbit {

BatchInferenceResult run_batch_inference(const std::string& model,
                                         const BatchInferenceOptions& options) {
  const GenerateOptions& generation = options.generation;
  if (generation.n != 1 || generation.logprobs || generation.top_logprobs > 0) {
    throw error("batch inference writes one answer for each row, without log-probabilities")
        .cure("use Model::generate_batch for n and logprobs");
  }
  train::refuse_other_formats(options.output_file);
  OpenedModel opened(model, options, QuantPolicy(options));
  train::ResumableOutput output(options.output_file, options.overwrite,
                                opened.inputs(options.data_paths()));
  train::warn_of_missing_prompt_options(opened, options);
  Model::State state(opened);
  return train::BatchJob(state, options, output).run();
}

}  // namespace kbit
