#include "train/data/dataset.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <variant>

#include <fmt/format.h>

#include "base/json_numbers.h"
#include "base/message.h"
#include "base/progress.h"
#include "base/random.h"
#include "base/strings.h"
#include "text/chat/content_parts.h"
#include "train/data/chat_labels.h"
#include "train/data/data_scan.h"
#include "train/data/drop_report.h"
#include "train/data/fallback_template.h"
#include "train/data/schemas.h"
#include "train/data/text_labels.h"

namespace kbit::train {
namespace {

using Notices = std::vector<std::string>;

void check_data_options(const DataOptions& options) {
  if (options.files.empty()) throw error("there is no data").cure("give a file with --data");
  if (options.max_length < 2) {
    throw error("--max-length is {}", options.max_length).cure("give 2 or more");
  }
  if (!(options.eval_fraction >= 0 && options.eval_fraction < 1)) {
    throw error("--eval-fraction is {}", options.eval_fraction).cure("give a fraction below 1");
  }
  if (const double fraction = options.max_bad_fraction.value_or(0);
      !(fraction >= 0 && fraction <= 1)) {
    throw error("--max-bad-fraction is {}", fraction).cure("give a fraction from 0 to 1");
  }
  if (!options.sample_by.empty() && options.sample_by != "line" &&
      options.sample_by != "paragraph") {
    throw error("--sample-by is '{}'", options.sample_by).cure("use line or paragraph");
  }
  if (options.eval_fraction > 0 && !options.eval_files.empty()) {
    throw error("--eval-data and --eval-fraction are both given").cure("give one of them");
  }
  if (options.prompt_field.empty() != options.completion_field.empty()) {
    throw error("only one of --prompt-field and --completion-field is given").cure("give both");
  }
  if (!options.prompt_field.empty() && options.prompt_field == options.completion_field) {
    throw error("--prompt-field and --completion-field are the same column")
        .cure("give --dataset-text-field for a single one");
  }
  const std::string& text_field = options.dataset_text_field;
  if (!options.prompt_field.empty() && !text_field.empty() && text_field != "text") {
    throw error("--prompt-field and --dataset-text-field are both given").cure("give one of them");
  }
}

struct LabelledRow : LabelledChat {
  /// Truncates the examples, and removes those that are left without a trained token.
  void cut(std::int64_t max_length) {
    const std::vector<bool>& trained = examples.front().trained;
    prompt_tokens = std::find(trained.begin(), trained.end(), true) - trained.begin();
    for (Example& example : examples) {
      longest = std::max(longest, std::ssize(example.ids));
      example.ids.resize(std::min(max_length, std::ssize(example.ids)));
      example.trained.resize(example.ids.size());
    }
    std::erase_if(examples, [](const Example& example) { return example.trained_tokens() == 0; });
    if (examples.empty() && longest <= max_length) throw error("the row has no token to train on");
  }

  std::int64_t prompt_tokens = 0;
  /// The length of the longest example before truncation.
  std::int64_t longest = 0;
  bool is_chat = false;
  /// Why the row is flagged as not to be trained, or empty.
  std::string skip_reason;
  /// The row as JSON, if it is to be saved.
  std::string text;
};

using LabellingOutcome = std::variant<LabelledRow, Error>;

/// Counts the row in `drops`. Returns the row if it is kept, and otherwise null.
const LabelledRow* enter_row(DropReport& drops, const RowPlace& place,
                             const LabellingOutcome& outcome) {
  const auto* row = std::get_if<LabelledRow>(&outcome);
  if (row == nullptr) {
    drops.drop_as_bad(place, std::get<Error>(outcome));
  } else if (!row->skip_reason.empty()) {
    drops.drop_as_skipped(place, row->skip_reason);
  } else if (row->examples.empty()) {
    drops.drop_as_too_long(place, row->prompt_tokens);
  } else {
    row->longest > place.options->max_length ? drops.keep_truncated(place, row->longest)
                                             : drops.keep(place);
    return row;
  }
  return nullptr;
}

/// Builds one Dataset, and counts the rows that need a warning.
class DatasetBuilder {
 public:
  DatasetBuilder(const std::string& name, const DataOptions& options) : drops_(name, options) {}

  void add(const RowPlace& place, const LabellingOutcome& outcome) {
    if (enter_row(drops_, place, outcome) == nullptr) return;
    const auto& row = std::get<LabelledRow>(outcome);
    has_chats = has_chats || row.is_chat;
    split_ += row.examples.size() > 1 ? 1 : 0;
    lost_reasoning_ += row.lost_reasoning ? 1 : 0;
    if (!row.non_stop_closing.empty()) {
      ++non_stop_;
      non_stop_closing_ = row.non_stop_closing;
    }
    // Copying drops the vectors' spare capacity, and keeps the examples contiguous on the heap.
    std::ranges::copy(row.examples, std::back_inserter(dataset_.examples));
    text += row.text;
  }

  Dataset finish(Notices& notices) {
    drops_.close(dataset_, notices);
    const auto note = [&](std::int64_t rows, std::string_view what) {
      if (rows > 0) notices.push_back(drops_.sentence(rows, what));
    };
    note(split_, "gave several examples, since the chat template rewrites earlier turns");
    note(lost_reasoning_,
         "had reasoning that the chat template leaves out, which is not trained; some templates "
         "keep it only with `enable_thinking` set in `chat_template_kwargs`");
    note(non_stop_,
         format_message(
             "had an answer that the chat template ends with {0}, where the model does not "
             "stop; if that is a token, give --eos-token '{0}'",
             non_stop_closing_));
    return std::move(dataset_);
  }

  /// The rows that were kept, as JSON Lines, if `keeps_text` is set.
  std::string text;
  bool keeps_text = false;
  bool has_chats = false;

 private:
  DropReport drops_;
  Dataset dataset_;
  std::int64_t split_ = 0;
  std::int64_t lost_reasoning_ = 0;
  std::int64_t non_stop_ = 0;
  std::string non_stop_closing_;
};

/// Returns the chat format to label with. In v1, a fallback template did not escape closing tags.
text::ChatFormat format_for_version(CompatVersion compat, const TrainingFormat& chosen) {
  if (compat != CompatVersion::v1 || chosen.fallback_template.empty()) return chosen.format;
  std::string source = chosen.fallback_template;
  for (const char* tag : {"tools>", "tool_"})
    source = replace_all(source, fmt::format(R"(.replace('</{0}', '<\\/{0}'))", tag), "");
  return chosen.format.with_template(source);
}

/// The second pass over the rows, which tokenizes and labels them.
class RowLabeller {
 public:
  /// The arguments must outlive the labeller.
  RowLabeller(const DataOptions& options, const ModelText& model, const EndTokens& ends,
              const DataScan& scan, ThreadPool& pool)
      : options_(options), tokenizer_(*model.tokenizer), ends_(ends), pool_(pool) {
    if (!scan.has_chats) return;
    format = choose_format(scan.needs, model, ends, options.compat);
    chats_.emplace(format_for_version(options.compat, *format), tokenizer_, ends, options.compat);
  }

  /// Adds each row to the builder that `builder_of` returns for its index, or skips it if that is
  /// null. Clears the `keys` of dropped rows, and throws an Error if there are too many.
  template <class BuilderOf>
  void label(std::span<const DataFile> files, const std::string& name, RowKeys& keys,
             const BuilderOf& builder_of) const {
    DropReport all(name, options_);
    Progress progress("tokenizing", keys.size(), Progress::Unit::items);
    const auto work = [&](const RowPlace& place, const Json& json) {
      const DatasetBuilder* builder =
          place.index < std::ssize(keys) ? builder_of(place.index) : nullptr;
      return builder != nullptr ? label_row(json, *place.options, builder->keeps_text)
                                : LabelledRow();
    };
    const auto collect = [&](const RowPlace& place, const LabellingOutcome& outcome) {
      if (place.index >= std::ssize(keys))
        throw error("{} changed while it was read", place.file->name());
      progress.advance(1);
      DatasetBuilder* builder = builder_of(place.index);
      if (builder == nullptr) return;
      builder->add(place, outcome);
      if (enter_row(all, place, outcome) == nullptr) keys[place.index].reset();
      all.abort_if_all_bad();
    };
    stream_rows(files, options_, pool_, work, collect);
    if (!options_.only_held_out) all.require_every_file();
    all.require_enough_rows();
  }

  /// The chat format, unless no row is a chat.
  std::optional<TrainingFormat> format;

 private:
  LabelledRow label_row(const Json& json, const DataOptions& options, bool keeps_text) const {
    ParsedRow parsed = read_sample(json, options);
    LabelledRow row;
    row.skip_reason = std::move(parsed.skip_reason);
    if (!row.skip_reason.empty()) return row;
    if (keeps_text) row.text = dump_json(as_row(parsed.sample)) + "\n";
    if (auto* chat = std::get_if<ChatSample>(&parsed.sample)) {
      if (!format || !chats_) throw error("the file changed while it was read");
      format->rename_roles(*chat);
      // Before v3, a message's media were ignored, but the chat format refuses them.
      if (options.compat < CompatVersion::v3) {
        for (Json& message : chat->messages) text::erase_media_members(message);
      }
      static_cast<LabelledChat&>(row) = chats_->label(std::move(*chat), options.max_length);
      row.is_chat = true;
    } else {
      row.examples = {label_text(std::get<TextSample>(parsed.sample), tokenizer_, ends_)};
    }
    row.cut(options.max_length);
    return row;
  }

  const DataOptions& options_;
  const text::Tokenizer& tokenizer_;
  const EndTokens& ends_;
  ThreadPool& pool_;
  std::optional<ChatLabeller> chats_;
};

Split split_asked_for(const DataOptions& options, const DataFiles& files) {
  if (!files.held_out.empty()) return {.by = Split::By::files};
  if (options.eval_fraction == 0) return {};
  return {.by = options.compat == CompatVersion::v1 ? Split::By::shuffle : Split::By::prompt,
          .seed = options.seed,
          .fraction = options.eval_fraction};
}

std::uint64_t digest_of(std::span<const Example> examples) {
  std::uint64_t digest = 0;
  for (const Example& example : examples) {
    digest = mix_bits(digest ^ example.ids.size());
    for (size_t i = 0; i < example.ids.size(); ++i) {
      const std::uint64_t trained = example.trained[i] ? 1 : 0;
      digest = mix_bits(digest ^ (static_cast<std::uint64_t>(example.ids[i]) << 1 | trained));
    }
  }
  return digest;
}

void note_leaks(const TrainingData& data, Notices& notices) {
  std::multiset<std::uint64_t> unseen;
  for (const Example& example : data.held_out.examples) unseen.insert(digest_of({&example, 1}));
  if (unseen.empty()) return;
  for (const Example& example : data.train.examples) unseen.erase(digest_of({&example, 1}));
  const size_t all = data.held_out.examples.size();
  if (unseen.size() == all) return;
  notices.push_back(
      fmt::format("{} of {} are in the training data too, which flatters the held-out loss",
                  all - unseen.size(), counted(all, "held-out example")));
}

}  // namespace

std::int64_t Dataset::tokens() const {
  std::int64_t sum = 0;
  for (const Example& example : examples) sum += std::ssize(example.ids);
  return sum;
}

std::int64_t Dataset::trained_tokens() const {
  std::int64_t sum = 0;
  for (const Example& example : examples) sum += example.trained_tokens();
  return sum;
}

std::vector<std::int64_t> Dataset::lengths() const {
  std::vector<std::int64_t> result;
  result.reserve(examples.size());
  for (const Example& example : examples) result.push_back(std::ssize(example.ids));
  return result;
}

TrainingData prepare_data(const DataOptions& options, const ModelText& model) {
  check_data_options(options);
  const EndTokens ends(model, options.eos_token);
  const std::string train_name = options.is_only_scored ? "data" : "training data";
  const std::string held_out_name = "held-out data";
  ThreadPool pool(options.threads);

  TrainingData data;
  DataFiles files = find_data_files(options, data.notices);
  if (options.only_held_out) files.held_out.clear();
  mark_files_for_detection(files, options);
  DataScan scan;
  const RowKeys keys = scan.add(files.train, train_name, options, pool, data.notices);
  RowKeys other_keys;
  if (!files.held_out.empty())
    other_keys = scan.add(files.held_out, held_out_name, options, pool, data.notices);
  const RowLabeller labeller(options, model, ends, scan, pool);
  if (labeller.format) {
    data.chat_template = labeller.format->fallback_template;
    std::ranges::copy(labeller.format->notices, std::back_inserter(data.notices));
  }
  scan.report(model, data.notices);

  Split split = split_asked_for(options, files);
  const bool has_own_files = split.by == Split::By::files;
  // Only labelling shows which rows are usable. It is repeated if one side of the split has none.
  for (bool is_done = false; !is_done;) {
    DatasetBuilder train(train_name, options);
    DatasetBuilder held_out(held_out_name, options);
    held_out.keeps_text = options.keeps_held_out_rows;
    const std::vector<bool> mask = options.only_held_out ? options.only_held_out->recover_mask(keys)
                                   : has_own_files       ? std::vector(keys.size(), false)
                                                         : split.held_out_mask(keys);
    DatasetBuilder* const selected = options.only_held_out ? &train : &held_out;
    DatasetBuilder* const unselected = options.only_held_out ? nullptr : &train;
    RowKeys usable = keys;
    labeller.label(files.train, train_name, usable,
                   [&](std::int64_t row) { return mask[row] ? selected : unselected; });
    is_done = !split.ensure_both_sides(usable);
    if (!is_done) continue;
    split.count(has_own_files ? other_keys : keys);
    if (has_own_files) {
      labeller.label(files.held_out, held_out_name, other_keys,
                     [&](std::int64_t) { return &held_out; });
    }
    data.train = train.finish(data.notices);
    data.trains_chats = train.has_chats;
    data.held_out = held_out.finish(data.notices);
    data.held_out_rows = std::move(held_out.text);
  }
  if (data.train.examples.empty()) {
    throw error("--eval-fraction {} leaves none of the rows to train on", options.eval_fraction)
        .cure("resume with the same options and data");
  }
  if (split.by == Split::By::whole_row)
    data.notices.emplace_back(
        "many rows have the same prompt, so rows are split by their whole text");
  data.record = {options.compat, options, model.allow_special_tokens, split};

  data.digest = digest_of(data.train.examples);
  data.held_out_digest = digest_of(data.held_out.examples);
  note_leaks(data, data.notices);
  return data;
}

}  // namespace kbit::train
