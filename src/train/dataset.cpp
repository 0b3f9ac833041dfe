#include "train/dataset.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>
#include <variant>

#include <fmt/format.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/random.h"
#include "train/data/chat_labels.h"
#include "train/data/rows.h"
#include "train/data/shapes.h"
#include "train/data/stand_in.h"
#include "train/data/text_labels.h"
#include "train/shuffle.h"

namespace kbit::train {
namespace {

// A run stops if its bad rows pass both of these.
constexpr std::int64_t kBadRowsAllowed = 4;
constexpr std::int64_t kBadPercentAllowed = 10;
constexpr size_t kDroppedRowsNamed = 5;

struct SourceRow {
  const std::filesystem::path* file;
  std::int64_t line;
  /// What the row says, or why it is bad.
  std::variant<Sample, Error> content;
};

void check_data_options(const DataOptions& options) {
  if (options.files.empty()) throw error("there is no data").cure("give a file with --data");
  if (options.max_length < 2) {
    throw error("--max-length is {}", options.max_length).cure("give 2 or more");
  }
  if (!(options.eval_fraction >= 0 && options.eval_fraction < 1)) {
    throw error("--eval-fraction is {}", options.eval_fraction).cure("give a share below 1");
  }
  if (options.eval_fraction > 0 && !options.eval_files.empty()) {
    throw error("--eval-data and --eval-fraction are both given").cure("give one of them");
  }
  if (options.prompt_field.empty() != options.completion_field.empty()) {
    throw error("only one of --prompt-field and --completion-field is given").cure("give both");
  }
  const std::string& text_field = options.dataset_text_field;
  if (!options.prompt_field.empty() && !text_field.empty() && text_field != "text") {
    throw error("--prompt-field and --dataset-text-field are both given").cure("give one of them");
  }
}

std::vector<SourceRow> read_source_rows(const std::vector<std::filesystem::path>& files,
                                        const DataOptions& options, std::set<std::string>& unused) {
  std::vector<SourceRow> rows;
  for (const std::filesystem::path& file : files) {
    const size_t before = rows.size();
    const auto on_row = [&](std::int64_t line, const Json& row) {
      try {
        rows.push_back({&file, line, read_sample(row, options, unused)});
      } catch (const Error& fault) {
        rows.push_back({&file, line, fault});
      }
    };
    const auto on_fault = [&](std::int64_t line, const std::string& reason) {
      rows.push_back({&file, line, Error(reason, "write one JSON object on each line, in UTF-8")});
    };
    read_rows(file, {on_row, on_fault});
    if (rows.size() == before) {
      throw error("{} has no rows", file.string()).cure("write one JSON object on each line");
    }
  }
  return rows;
}

/// Moves a seeded share of the good rows out of `rows`. Both parts keep their order.
std::vector<SourceRow> hold_out(std::vector<SourceRow>& rows, const DataOptions& options) {
  const auto is_good = [](const SourceRow& row) { return row.content.index() == 0; };
  const std::int64_t good = std::ranges::count_if(rows, is_good);
  const auto held = std::max<std::int64_t>(1, std::llround(options.eval_fraction * good));
  if (good > 0 && held >= good) {
    throw error("--eval-fraction {} leaves none of {} rows to train on", options.eval_fraction,
                good)
        .cure("lower it, or add rows");
  }
  const std::vector<std::int64_t> ranks = shuffled(good, options.seed, kHeldOutStream);
  auto rank = ranks.begin();
  std::vector<SourceRow> kept;
  std::vector<SourceRow> held_out;
  for (SourceRow& row : rows) {
    const bool is_held = is_good(row) && *rank++ < held;
    (is_held ? held_out : kept).push_back(std::move(row));
  }
  rows = std::move(kept);
  return held_out;
}

std::string count_of_rows(std::int64_t count) {
  return fmt::format("{} {}", count, count == 1 ? "row" : "rows");
}

std::string describe_dropped(const DroppedRow& row) {
  return fmt::format("line {} of {}: {}", row.row, row.file, row.reason);
}

/// Makes one Dataset, and keeps count of what the user should hear about.
class DatasetBuilder {
 public:
  /// `chats` may be null if no row is a chat.
  DatasetBuilder(const DataOptions& options, const text::Tokenizer& tokenizer,
                 const EndTokens& ends, const ChatLabeller* chats)
      : options_(options), tokenizer_(tokenizer), ends_(ends), chats_(chats) {}

  void add(SourceRow row) {
    check_interrupt();
    ++dataset_.rows;
    if (const Error* fault = std::get_if<Error>(&row.content)) {
      drop_as_bad(row, *fault);
      return;
    }
    try {
      keep(row, label(std::move(std::get<Sample>(row.content))));
    } catch (const Error& fault) {
      drop_as_bad(row, fault);
    }
  }

  /// `name` says in messages which data this is.
  Dataset finish(std::string_view name, std::vector<std::string>& notices) {
    require_enough(name);
    const std::vector<DroppedRow>& dropped = dataset_.dropped;
    if (!dropped.empty()) {
      std::string notice = fmt::format("dropped {} of {} of the {}", dropped.size(),
                                       count_of_rows(dataset_.rows), name);
      for (size_t i = 0; i < std::min(dropped.size(), kDroppedRowsNamed); ++i) {
        notice += "\n  " + describe_dropped(dropped[i]);
      }
      if (dropped.size() > kDroppedRowsNamed) notice += "\n  --dry-run --json lists them all";
      notices.push_back(std::move(notice));
    }
    const auto note = [&](std::int64_t rows, std::string_view what) {
      if (rows > 0)
        notices.push_back(fmt::format("{} of the {} {}", count_of_rows(rows), name, what));
    };
    note(dataset_.truncated,
         fmt::format("had to be truncated to --max-length {}", options_.max_length));
    note(split_, "gave several examples, since the chat template rewrites earlier turns");
    note(lost_reasoning_, "had reasoning that the chat template leaves out, which is not trained");
    note(endless_,
         fmt::format("had an answer that the chat template ends with {0}, where the model does not "
                     "stop; if that is a token, give --eos-token '{0}'",
                     endless_closing_));
    return std::move(dataset_);
  }

 private:
  std::vector<Example> label(Sample sample) {
    if (const auto* text = std::get_if<TextSample>(&sample)) {
      return {label_text(*text, tokenizer_, ends_)};
    }
    LabelledChat chat = chats_->label(std::move(std::get<ChatSample>(sample)), options_.max_length);
    lost_reasoning_ += chat.lost_reasoning ? 1 : 0;
    if (!chat.endless_closing.empty()) {
      ++endless_;
      endless_closing_ = std::move(chat.endless_closing);
    }
    return std::move(chat.examples);
  }

  void keep(const SourceRow& row, std::vector<Example> examples) {
    const std::vector<TokenId>& labels = examples.front().labels;
    const std::int64_t prompt =
        std::ranges::find_if(labels, [](TokenId id) { return id != kUntrained; }) - labels.begin();
    bool truncated = false;
    for (Example& example : examples) {
      if (std::ssize(example.ids) <= options_.max_length) continue;
      example.ids.resize(options_.max_length);
      example.labels.resize(options_.max_length);
      truncated = true;
    }
    std::erase_if(examples, [](const Example& example) { return example.trained_tokens() == 0; });
    if (examples.empty()) {
      if (!truncated) throw error("the row has no token to train on");
      drop(row, fmt::format("the prompt has {} tokens, which leaves no room for the answer within "
                            "--max-length {}",
                            prompt, options_.max_length));
      return;
    }
    dataset_.truncated += truncated ? 1 : 0;
    split_ += examples.size() > 1 ? 1 : 0;
    std::ranges::move(examples, std::back_inserter(dataset_.examples));
  }

  void drop(const SourceRow& row, std::string reason) {
    dataset_.dropped.push_back({row.line, std::move(reason), row.file->string()});
  }

  void drop_as_bad(const SourceRow& row, const Error& fault) {
    drop(row, fault.cause());
    if (bad_++ > 0) return;
    first_bad_ = Error(describe_dropped(dataset_.dropped.back()),
                       fault.cure().empty() ? "correct or remove such rows" : fault.cure());
  }

  void require_enough(std::string_view name) const {
    const bool too_many = bad_ > kBadRowsAllowed && bad_ * 100 > dataset_.rows * kBadPercentAllowed;
    if (too_many || (bad_ > 0 && bad_ == dataset_.rows)) {
      throw Error(fmt::format("{} of {} of the {} cannot be used, beginning with {}", bad_,
                              count_of_rows(dataset_.rows), name, first_bad_->cause()),
                  first_bad_->cure());
    }
    if (dataset_.examples.empty()) {
      throw error("no row of the {} is left after {} were dropped, beginning with {}", name,
                  dataset_.dropped.size(), describe_dropped(dataset_.dropped.front()))
          .cure("raise --max-length");
    }
  }

  const DataOptions& options_;
  const text::Tokenizer& tokenizer_;
  const EndTokens& ends_;
  const ChatLabeller* chats_;

  Dataset dataset_;
  std::int64_t bad_ = 0;
  std::optional<Error> first_bad_;
  std::int64_t split_ = 0;
  std::int64_t lost_reasoning_ = 0;
  std::int64_t endless_ = 0;
  std::string endless_closing_;
};

struct Survey {
  void add(const std::vector<SourceRow>& rows) {
    for (const SourceRow& row : rows) {
      const Sample* sample = std::get_if<Sample>(&row.content);
      if (sample == nullptr) continue;
      if (const auto* chat = std::get_if<ChatSample>(sample)) {
        has_chats = true;
        needs.add(*chat);
      } else if (!std::get<TextSample>(*sample).prompt.empty()) {
        has_raw_prompts = true;
      }
    }
  }

  bool has_chats = false;
  bool has_raw_prompts = false;
  ChatNeeds needs;
};

std::uint64_t digest_of(const std::vector<Example>& examples) {
  std::uint64_t digest = 0;
  for (const Example& example : examples) {
    digest = mix_bits(digest ^ example.ids.size());
    for (size_t i = 0; i < example.ids.size(); ++i) {
      const std::uint64_t trained = example.labels[i] != kUntrained ? 1 : 0;
      digest = mix_bits(digest ^ (static_cast<std::uint64_t>(example.ids[i]) << 1 | trained));
    }
  }
  return digest;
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
  const text::Tokenizer& tokenizer = *model.tokenizer;
  const EndTokens ends(model, options.eos_token);

  std::set<std::string> unused;
  std::vector<SourceRow> rows = read_source_rows(options.files, options, unused);
  std::vector<SourceRow> held_out = options.eval_fraction > 0
                                        ? hold_out(rows, options)
                                        : read_source_rows(options.eval_files, options, unused);
  Survey survey;
  survey.add(rows);
  survey.add(held_out);

  TrainingData data;
  std::optional<ChatLabeller> chats;
  if (survey.has_chats) {
    TrainingFormat chosen = choose_format(survey.needs, model, ends);
    chats.emplace(std::move(chosen.format), tokenizer, ends);
    data.chat_template = std::move(chosen.stand_in);
    data.notices = std::move(chosen.notices);
  }
  if (survey.has_raw_prompts && model.chat) {
    data.notices.emplace_back(
        "prompt and completion are trained as plain text, which `kbit run --raw` sends; to train "
        "them as a chat, give --prompt-field prompt --completion-field completion");
  }
  if (!unused.empty()) {
    data.notices.push_back(fmt::format("these columns are not used: {}", fmt::join(unused, ", ")));
  }

  const auto build = [&](std::vector<SourceRow>& source, std::string_view name) {
    DatasetBuilder builder(options, tokenizer, ends, chats ? &*chats : nullptr);
    for (SourceRow& row : source) builder.add(std::move(row));
    return builder.finish(name, data.notices);
  };
  data.train = build(rows, "training data");
  if (!held_out.empty()) data.held_out = build(held_out, "held-out data");

  for (const Example& example : data.train.examples) {
    for (const TokenId id : example.ids) {
      if (tokenizer.is_special(id)) data.special_ids.insert(id);
    }
  }
  data.digest = digest_of(data.train.examples);
  return data;
}

}  // namespace kbit::train
