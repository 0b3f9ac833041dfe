#include "convert/calibration/calibration.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/isa.h"
#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "model/loading/checkpoint.h"
#include "model/loading/memory_plan.h"
#include "runtime/model_state.h"
#include "train/data/readers/text_source.h"
#include "train/data/shuffle.h"
#include "train/plan.h"

namespace kbit {
namespace {

constexpr std::int64_t kMinCalibrationTokens = 64;

std::int64_t tokens_in(const Windows& texts) {
  std::int64_t tokens = 0;
  for (const auto& text : texts) tokens += std::ssize(text);
  return tokens;
}

bool is_plain_text_file(const fs::path& path) {
  const std::string extension = train::extension_of(path);
  return fs::is_regular_file(path) &&
         (extension == ".txt" || extension == ".md" || extension == ".raw");
}

std::vector<TokenId> read_plain_text(const fs::path& path, const std::string& encoding,
                                     const text::Tokenizer& tokenizer) {
  train::TextSource source(train::DataFile(path), encoding);
  std::vector<TokenId> ids(tokenizer.start_ids().begin(), tokenizer.start_ids().end());
  for (std::string piece; !source.peek(1).empty(); piece.clear()) {
    while (piece.size() < 1 << 20 && !source.peek(1).empty()) piece += source.take_through("\n");
    utf8::require_valid(piece, source.name());
    std::ranges::copy(tokenizer.encode(piece, false), std::back_inserter(ids));
  }
  return ids;
}

/// Returns the ids of each row, and of each whole plain text file.
Windows read_calibration_texts(const OpenedModel& opened, const CalibrationOptions& options,
                               const train::ModelText& text) {
  Windows texts;
  train::DataOptions rows;
  static_cast<RowFormat&>(rows) = options;
  rows.is_calibration = true;
  rows.max_length = 1 << 24;
  rows.assistant_only_loss = rows.completion_only_loss = false;
  rows.threads = opened.backend->info().threads;
  for (const std::string& path : options.calibration_data) {
    if (options.sample_by.empty() && is_plain_text_file(path)) {
      texts.push_back(read_plain_text(path, options.data_encoding, *text.tokenizer));
    } else {
      rows.files.emplace_back(path);
    }
  }
  if (!rows.files.empty()) {
    for (train::Example& example : read_training_data(opened, rows, text).train.examples)
      texts.push_back(std::move(example.ids));
  }
  for (const auto& ids : texts) require_embeddings_for(ids, opened, *text.tokenizer);
  return texts;
}

/// Cuts texts into windows that each begin with `start` (BOS), and shuffles them with a fixed seed.
Windows cut_and_shuffle(const Windows& texts, size_t length, std::span<const TokenId> start) {
  if (start.size() >= length) start = {};
  Windows windows;
  for (const std::vector<TokenId>& ids : texts) {
    for (auto next = ids.begin(); next != ids.end();) {
      auto& window = windows.emplace_back();
      if (next != ids.begin()) window.assign(start.begin(), start.end());
      const auto end = next + std::min<std::int64_t>(length - window.size(), ids.end() - next);
      window.insert(window.end(), std::exchange(next, end), end);
    }
  }
  Windows mixed;
  for (const std::int64_t i : train::shuffled(std::ssize(windows), 0, 0)) {
    if (windows[i].size() > 1) mixed.push_back(std::move(windows[i]));
  }
  return mixed;
}

/// Takes windows from the end of `windows`, until they have `tokens` tokens.
Windows take_windows(Windows& windows, std::int64_t tokens) {
  Windows taken;
  for (; tokens > 1 && !windows.empty(); windows.pop_back()) {
    std::vector<TokenId>& own = taken.emplace_back(std::move(windows.back()));
    own.resize(std::min(tokens, std::ssize(own)));
    tokens -= std::ssize(own);
  }
  return taken;
}

}  // namespace

Calibration::Calibration(const OpenedModel& opened, const CalibrationOptions& options,
                         bool holds_out)
    : backend_(cpu::choose_isa().value, opened.host_threads()),
      budget_(memory_budget(opened.options.max_memory)) {
  constexpr std::int64_t kHeldOutTokens = 2048;
  constexpr int kDefaultWindow = 512;
  constexpr int kShortestWindow = 8;
  const int positions = opened.architecture.spec.max_positions;
  const int window =
      options.max_length != 0 ? options.max_length : std::min(kDefaultWindow, positions);
  if (options.calibration_tokens < kMinCalibrationTokens) {
    throw error("--calibration-tokens is {}", options.calibration_tokens)
        .cure("set it to {} or more", kMinCalibrationTokens);
  }
  if (window < kShortestWindow || window > positions) {
    throw error("--max-length is {}", window)
        .cure("set it from {} to {}", kShortestWindow, positions);
  }
  if (opened.backend->info().device != "cpu") log::info("note: calibration runs on the CPU");

  const train::ModelText text = read_model_text(opened);
  const Windows texts = read_calibration_texts(opened, options, text);
  const std::int64_t all = tokens_in(texts);
  if (all < kMinCalibrationTokens) {
    throw error("the calibration data has {}", counted(all, "token"))
        .cure("give {} or more; {} do well", kMinCalibrationTokens, options.calibration_tokens);
  }
  Windows pool =
      cut_and_shuffle(texts, std::min<std::int64_t>(window, all / 8), text.tokenizer->start_ids());
  if (holds_out) held_out_ = take_windows(pool, std::min(kHeldOutTokens, all / 8));
  windows_ = take_windows(pool, options.calibration_tokens);
  log::info("calibrating on {} of the data's {} tokens{}", tokens_in(windows_), all,
            holds_out ? fmt::format(", and holding out {}", tokens_in(held_out_)) : "");
  if (tokens_in(windows_) < options.calibration_tokens / 4) {
    log::warning("that is far less than --calibration-tokens ({}), so more data would do better",
                 options.calibration_tokens);
  }
}

void Calibration::require_room_to_report(const LoadPlan& plan) const {
  require_room_to_calibrate(
      program_bytes(plan, backend_) + LayerwiseRun::bytes_for(plan, backend_, held_out_, true) +
          LayerwiseRun::bytes_for(before_quantizing(plan), backend_, held_out_, true),
      budget_);
}

CalibrationReport Calibration::report(const LoadPlan& plan, const fs::path& folder) {
  log::info("scoring the held-out text");
  const LoadPlan original = before_quantizing(plan);
  ModuleReader reader(backend_);
  LayerwiseRun reference(original, reader, backend_, held_out_);
  const auto kl_of = [&](const LoadPlan& quantized) {
    LayerwiseRun run(quantized, reader, backend_, held_out_);
    const double kl = reference.compare(run).kl;
    if (!std::isfinite(kl)) throw not_finite_error();
    return kl;
  };

  const Repository files = Repository::open(folder.string());
  const Architecture architecture(read_model_config(files), &files);
  const TensorIndex tensors = read_model_tensors(files);
  LoadOptions same_arithmetic;
  same_arithmetic.compute_dtype = name_of(plan.compute);
  LoadPlan plain = plan;
  for (ModulePlan& module : plain.modules) module.method = QuantMethod::plain;
  return {.tokens = tokens_in(windows_),
          .held_out_tokens = tokens_in(held_out_),
          .kl = kl_of(make_plan(architecture, &tensors, QuantPolicy(same_arithmetic))),
          .plain_kl = kl_of(plain)};
}

}  // namespace kbit
