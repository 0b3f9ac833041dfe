#include "train/dataset.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <utility>
#include <variant>

#include <fmt/format.h>

#include "base/progress.h"
#include "base/random.h"
#include "base/strings.h"
#include "train/data/chat_labels.h"
#include "train/data/ledger.h"
#include "train/data/shapes.h"
#include "train/data/stand_in.h"
#include "train/data/text_labels.h"
#include "train/shuffle.h"

namespace kbit::train {
namespace {

using Notices = std::vector<std::string>;

void check_data_options(const DataOptions& options) {
  if (options.files.empty()) throw error("there is no data").cure("give a file with --data");
  if (options.max_length < 2) {
    throw error("--max-length is {}", options.max_length).cure("give 2 or more");
  }
  if (!(options.eval_fraction >= 0 && options.eval_fraction < 1)) {
    throw error("--eval-fraction is {}", options.eval_fraction).cure("give a share below 1");
  }
  if (const double share = options.max_bad_fraction.value_or(0); !(share >= 0 && share <= 1)) {
    throw error("--max-bad-fraction is {}", share).cure("give a share from 0 to 1");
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

/// What the rows hold, which decides the chat format and so must be known before any is labelled.
class Survey {
 public:
  /// Gives, for each row, whether it is good.
  std::vector<bool> add(std::span<const DataFile> files, const std::string& name,
                        const DataOptions& options, ThreadPool& pool, Notices& notices) {
    std::vector<bool> is_good;
    Ledger ledger(name, options);
    Progress progress("reading rows", 0, Progress::Unit::items);
    const Notices own = stream_rows(
        files, options, pool, [&](RowPlace, const Json& row) { return read_sample(row, options); },
        [&](const RowPlace& place, const std::variant<ShapedRow, Error>& outcome) {
          const auto* row = std::get_if<ShapedRow>(&outcome);
          is_good.push_back(row != nullptr);
          row != nullptr ? ledger.keep() : ledger.drop_as_bad(place, std::get<Error>(outcome));
          if (row != nullptr) note(*row);
          ledger.require_hope();
          progress.advance(1);
        });
    ledger.require_enough();
    notices.insert(notices.end(), own.begin(), own.end());
    return is_good;
  }

  void report(const ModelText& model, Notices& notices) const {
    Notices shapes;
    bool has_preferences = false;
    for (const auto& [shape, rows] : shapes_) {
      shapes.push_back(fmt::format("{} ({})", shape, counted(rows, "row")));
      has_preferences = has_preferences || is_preference(shape);
    }
    if (shapes.size() > 1)
      notices.push_back(fmt::format("the rows differ in shape: {}", fmt::join(shapes, "; ")));
    if (has_preferences)
      notices.emplace_back(
          "preference rows are trained on the `chosen` answer alone, as ordinary examples");
    if (!raw_answer_column_.empty() && model.chat) {
      notices.push_back(fmt::format(
          "prompt and {0} are trained as plain text, which `kbit run --raw` sends; to train them "
          "as a chat, give --prompt-field prompt --completion-field {0}",
          raw_answer_column_));
    }
    if (!unused_.empty())
      notices.push_back(fmt::format("these columns are not used: {}", fmt::join(unused_, ", ")));
  }

  bool has_chats = false;
  ChatNeeds needs;

 private:
  void note(const ShapedRow& row) {
    // Rows that are keyed by their own ids would fill the screen.
    constexpr size_t kMostUnused = 40;
    ++shapes_[row.shape];
    for (const std::string& column : row.unused)
      unused_.insert(unused_.size() < kMostUnused || unused_.contains(column) ? column : "~others");
    if (const auto* chat = std::get_if<ChatSample>(&row.sample)) {
      has_chats = true;
      needs.add(*chat);
    } else if (!std::get<TextSample>(row.sample).prompt.empty()) {
      raw_answer_column_ = row.shape.substr(row.shape.rfind(' ') + 1);
    }
  }

  std::map<std::string, std::int64_t> shapes_;
  std::set<std::string> unused_;
  std::string raw_answer_column_;
};

/// Marks a seeded share of the good rows.
std::vector<bool> choose_held_out(std::vector<bool> is_good, const DataOptions& options) {
  const std::int64_t good = std::count(is_good.begin(), is_good.end(), true);
  const auto held = std::max<std::int64_t>(1, std::llround(options.eval_fraction * good));
  if (held >= good) {
    throw error("--eval-fraction {} leaves none of {} rows to train on", options.eval_fraction,
                good)
        .cure("lower it, or add rows");
  }
  const std::vector<std::int64_t> ranks = shuffled(good, options.seed, kHeldOutStream);
  auto rank = ranks.begin();
  for (auto&& mark : is_good) mark = mark && *rank++ < held;
  return is_good;
}

struct LabelledRow : LabelledChat {
  /// Cuts the examples to length, and removes those that keep no trained token.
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
  /// Before cutting.
  std::int64_t longest = 0;
  /// The row as JSON, if it is held out.
  std::string text;
};

/// Makes one Dataset, and keeps count of what the user should hear about.
class DatasetBuilder {
 public:
  DatasetBuilder(const std::string& name, const DataOptions& options)
      : max_length_(options.max_length), ledger_(name, options) {}

  void add(const RowPlace& place, const std::variant<LabelledRow, Error>& outcome) {
    if (const auto* fault = std::get_if<Error>(&outcome)) {
      ledger_.drop_as_bad(place, *fault);
      return ledger_.require_hope();
    }
    const auto& row = std::get<LabelledRow>(outcome);
    if (row.examples.empty()) return ledger_.drop_as_too_long(place, row.prompt_tokens);
    row.longest > max_length_ ? ledger_.keep_truncated(place, row.longest) : ledger_.keep();
    split_ += row.examples.size() > 1 ? 1 : 0;
    lost_reasoning_ += row.lost_reasoning ? 1 : 0;
    if (!row.endless_closing.empty()) {
      ++endless_;
      endless_closing_ = row.endless_closing;
    }
    // Copies have no spare room, and lie side by side.
    std::ranges::copy(row.examples, std::back_inserter(dataset_.examples));
    text += row.text;
  }

  Dataset finish(Notices& notices) {
    ledger_.require_enough();
    ledger_.close(dataset_, notices);
    const auto note = [&](std::int64_t rows, std::string_view what) {
      if (rows > 0) notices.push_back(ledger_.sentence(rows, what));
    };
    note(split_, "gave several examples, since the chat template rewrites earlier turns");
    note(lost_reasoning_, "had reasoning that the chat template leaves out, which is not trained");
    note(endless_,
         fmt::format("had an answer that the chat template ends with {0}, where the model does not "
                     "stop; if that is a token, give --eos-token '{0}'",
                     endless_closing_));
    return std::move(dataset_);
  }

  /// That of the rows that were kept.
  std::string text;

 private:
  std::int64_t max_length_;
  Ledger ledger_;
  Dataset dataset_;
  std::int64_t split_ = 0;
  std::int64_t lost_reasoning_ = 0;
  std::int64_t endless_ = 0;
  std::string endless_closing_;
};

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
  const text::Tokenizer& tokenizer = *model.tokenizer;
  const EndTokens ends(model, options.eos_token);
  const std::string train_name = options.is_only_scored ? "data" : "training data";
  const std::string held_out_name = "held-out data";
  ThreadPool pool(options.threads);

  TrainingData data;
  const DataFiles files = find_data_files(options, data.notices);
  Survey survey;
  const std::vector<bool> is_good =
      survey.add(files.train, train_name, options, pool, data.notices);
  const std::vector<bool> is_held = options.eval_fraction > 0 ? choose_held_out(is_good, options)
                                                              : std::vector(is_good.size(), false);
  std::vector<bool> all_held;
  if (!files.held_out.empty()) {
    all_held = survey.add(files.held_out, held_out_name, options, pool, data.notices);
    all_held.assign(all_held.size(), true);
  }

  std::optional<TrainingFormat> format;
  std::optional<ChatLabeller> chats;
  if (survey.has_chats) {
    format = choose_format(survey.needs, model, ends);
    chats.emplace(format->format, tokenizer, ends);
    data.chat_template = format->stand_in;
    std::ranges::copy(format->notices, std::back_inserter(data.notices));
  }
  survey.report(model, data.notices);

  DatasetBuilder train(train_name, options);
  DatasetBuilder held_out(held_out_name, options);
  Progress progress("tokenizing", is_held.size() + all_held.size(), Progress::Unit::items);
  const auto label_all = [&](std::span<const DataFile> sources, const std::vector<bool>& marks) {
    const auto is_marked = [&](const RowPlace& place) {
      return place.index < std::ssize(marks) && marks[place.index];
    };
    const auto label = [&](const RowPlace& place, const Json& json) {
      Sample sample = read_sample(json, options).sample;
      LabelledRow row;
      if (is_marked(place)) row.text = as_row(sample).dump() + "\n";
      if (auto* chat = std::get_if<ChatSample>(&sample)) {
        if (!chats) throw error("the file changed while it was read");
        format->rename_roles(*chat);
        static_cast<LabelledChat&>(row) = chats->label(std::move(*chat), options.max_length);
      } else {
        row.examples = {label_text(std::get<TextSample>(sample), tokenizer, ends)};
      }
      row.cut(options.max_length);
      return row;
    };
    stream_rows(sources, options, pool, label, [&](const RowPlace& place, const auto& outcome) {
      (is_marked(place) ? held_out : train).add(place, outcome);
      progress.advance(1);
    });
  };
  label_all(files.train, is_held);
  data.train = train.finish(data.notices);
  label_all(files.held_out, all_held);
  if (options.eval_fraction > 0 || !all_held.empty()) data.held_out = held_out.finish(data.notices);
  data.held_out_rows = std::move(held_out.text);

  std::vector<bool> occurs(tokenizer.size());
  for (const Example& example : data.train.examples) {
    for (const TokenId id : example.ids) occurs.at(id) = true;
  }
  for (TokenId id = 0; id < tokenizer.size(); ++id) {
    if (occurs[id] && tokenizer.is_special(id)) data.special_ids.insert(id);
  }
  data.digest = digest_of(data.train.examples);
  data.held_out_digest = digest_of(data.held_out.examples);
  note_leaks(data, data.notices);
  return data;
}

}  // namespace kbit::train
