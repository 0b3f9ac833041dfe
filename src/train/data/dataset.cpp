#include "train/data/dataset.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <iterator>
#include <set>
#include <utility>
#include <variant>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/json_numbers.h"
#include "base/message.h"
#include "base/progress.h"
#include "base/random.h"
#include "base/strings.h"
#include "train/data/data_scan.h"
#include "train/data/data_sources.h"
#include "train/data/drop_report.h"
#include "train/data/row_labeller.h"
#include "train/data/row_selection.h"

namespace kbit::train {
namespace {

using Notices = std::vector<std::string>;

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
    row->long_prompt > 0 ? drops.drop_as_too_long(place, row->long_prompt)
                         : drops.drop_as_excessive(place, row->longest);
  } else {
    row->longest > place.reader->options().max_length ? drops.keep_truncated(place, row->longest)
                                                      : drops.keep(place);
    return row;
  }
  return nullptr;
}

/// Builds one Dataset, and counts the rows that need a warning.
class DatasetBuilder {
 public:
  DatasetBuilder(const std::string& name, const DataOptions& options) : drops_(name, options) {
    dataset_.kind = options.kind;
  }

  void add(const RowPlace& place, const LabellingOutcome& outcome, int copies) {
    if (enter_row(drops_, place, outcome) == nullptr) return;
    const auto& row = std::get<LabelledRow>(outcome);
    has_chats = has_chats || row.is_chat;
    split_ += dataset_.kind == RowKind::answers && row.examples.size() > 1 ? 1 : 0;
    lost_reasoning_ += row.lost_reasoning ? 1 : 0;
    if (!row.non_stop_closing.empty()) {
      ++non_stop_;
      non_stop_closing_ = row.non_stop_closing;
    }
    for (int copy = 0; copy < copies; ++copy) {
      // Copying drops the vectors' spare capacity, and keeps the examples contiguous on the heap.
      std::ranges::copy(row.examples, std::back_inserter(dataset_.examples));
      std::ranges::copy(row.labels, std::back_inserter(dataset_.labels));
      std::ranges::copy(row.margins, std::back_inserter(dataset_.margins));
      std::ranges::copy(row.prompts, std::back_inserter(dataset_.prompts));
    }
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
  bool keeps_rows = false;
  bool has_chats = false;

 private:
  DropReport drops_;
  Dataset dataset_;
  std::int64_t split_ = 0;
  std::int64_t lost_reasoning_ = 0;
  std::int64_t non_stop_ = 0;
  std::string non_stop_closing_;
};

/// Where a row goes in the second pass, and how many times. A null builder skips the row.
struct RowUse {
  DatasetBuilder* builder = nullptr;
  int copies = 1;
};

/// The second pass over the rows, which tokenizes and labels them.
struct LabellingPass {
  /// Adds each row where `use_of` says for its index. Clears the `keys` of dropped rows, and throws
  /// an Error if there are too many.
  void run(std::span<const DataFile> files, const std::string& name, RowKeys& keys,
           const std::function<RowUse(std::int64_t)>& use_of) const {
    DropReport all(name, options);
    Progress progress("tokenizing", keys.size(), Progress::Unit::items);
    const auto work = [&](const RowPlace& place, Json json) {
      const DatasetBuilder* builder =
          place.index < std::ssize(keys) ? use_of(place.index).builder : nullptr;
      if (builder == nullptr) return LabelledRow();
      return labeller.label(place.reader->read(std::move(json)), builder->keeps_rows,
                            builder->keeps_text);
    };
    const auto collect = [&](const RowPlace& place, const LabellingOutcome& outcome) {
      if (place.index >= std::ssize(keys))
        throw error("{} changed while it was read", place.file->name());
      progress.advance(1);
      const RowUse use = use_of(place.index);
      if (use.builder == nullptr) return;
      use.builder->add(place, outcome, use.copies);
      if (enter_row(all, place, outcome) == nullptr) keys[place.index].reset();
      all.abort_if_all_bad();
    };
    stream_rows(files, options, pool, work, collect);
    if (!options.only_held_out) all.require_every_file();
    all.require_enough_rows();
  }

  const DataOptions& options;
  const RowLabeller& labeller;
  ThreadPool& pool;
};

Split split_asked_for(const DataOptions& options, const DataFiles& files) {
  if (!files.held_out.empty()) return {.by = Split::By::files, .kind = options.kind};
  if (options.eval_fraction == 0) return {};
  return {.by = options.compat == CompatVersion::v1 ? Split::By::shuffle : Split::By::prompt,
          .seed = options.seed,
          .fraction = options.eval_fraction,
          .kind = options.kind,
          .max_samples = options.max_samples};
}

/// Selects the rows that an earlier run held out, by repeating how it read and sampled them.
RowSelection rows_held_out(const Split& split, std::span<const DataFile> files, ScannedRows rows,
                           DataOptions options, ThreadPool& pool) {
  Notices repeated;
  if (split.kind != options.kind) {
    options.kind = split.kind;
    rows = DataScan().add(files, "data", options, pool, repeated);
  }
  RowSelection selection(files, std::move(rows), split.seed);
  if (split.by != Split::By::files) selection.apply_sources(repeated);
  selection.sample(split.max_samples, repeated);
  try {
    selection.keep(split.recover_mask(selection.keys()));
  } catch (const Error& failure) {
    // The record lacks the values of these options, so they cannot be compared with the run's.
    std::vector<std::string> names = private_options_of(options, options.datasets);
    if (names.empty()) throw;
    for (std::string& name : names) {
      name = name == "system"                ? spell_options("--system")
             : name == "prompt_template"     ? spell_options("--prompt-template")
             : name == "completion_template" ? spell_options("--completion-template")
                                             : spell_options("--datasets");
    }
    throw error("{}, or the run had another value of {}", failure.cause(),
                fmt::format("{}", fmt::join(names, " or ")))
        .cure("give exactly the run's options; if they are, {}", failure.cure());
  }
  return selection;
}

/// Applies slices and samples, and narrows the rows to the held-out ones if the options ask that.
RowSelection select_rows(std::span<const DataFile> files, ScannedRows rows,
                         const DataOptions& options, ThreadPool& pool, Notices& notices) {
  RowSelection selection =
      options.only_held_out
          ? rows_held_out(*options.only_held_out, files, std::move(rows), options, pool)
          : RowSelection(files, std::move(rows), options.seed);
  if (!options.only_held_out) selection.apply_sources(notices);
  selection.sample(options.max_samples, notices);
  return selection;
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

std::uint64_t digest_of(const Dataset& dataset) {
  std::uint64_t digest = digest_of(dataset.examples);
  for (const int label : dataset.labels) digest = mix_bits(digest ^ (label + 1U));
  for (const float margin : dataset.margins)
    digest = mix_bits(digest ^ std::bit_cast<std::uint32_t>(margin));
  // The rows of other kinds are kept only for metrics, which a resumed run may change.
  if (dataset.kind != RowKind::prompts) return digest;
  for (const PromptRow& row : dataset.prompts) digest = hash_text(digest, dump_json(row.columns));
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

std::string Dataset::label_name(size_t example, std::span<const std::string> classes) const {
  if (group_size(kind) == 2) return example % 2 == 0 ? "chosen" : "rejected";
  if (kind == RowKind::labelled_completions)
    return labels[example] != 0 ? "desirable" : "undesirable";
  return kind == RowKind::classes ? classes[labels[example]] : "";
}

TrainingData prepare_data(const DataOptions& given, const ModelText& model) {
  check_data_options(given);
  const EndTokens ends(model, given.eos_token);
  const std::string train_name = given.is_only_scored ? "data" : "training data";
  const std::string held_out_name = "held-out data";
  ThreadPool pool(given.threads);

  TrainingData data;
  DataFiles files = find_data_files(given, data.notices);
  if (given.only_held_out) files.held_out.clear();
  DataOptions options = given;
  if (options.accepts_prompts && options.kind == RowKind::answers &&
      has_only_prompts(files.train.front(), options))
    options.kind = RowKind::prompts;
  if (options.accepts_pairs && options.kind == RowKind::answers &&
      has_pairs(files.train.front(), options))
    options.kind = RowKind::pairs;
  mark_files_for_detection(files, options);
  DataScan scan;
  const RowSelection selection =
      select_rows(files.train, scan.add(files.train, train_name, options, pool, data.notices),
                  options, pool, data.notices);
  const RowKeys& keys = selection.keys();
  RowKeys other_keys;
  if (!files.held_out.empty())
    other_keys = scan.add(files.held_out, held_out_name, options, pool, data.notices).keys;
  if (options.kind == RowKind::classes) scan.classes.number(options.classes);
  data.classes = scan.classes.names();
  const RowLabeller labeller(options, model, ends, scan);
  if (labeller.format) {
    data.chat_template = labeller.format->fallback_template;
    std::ranges::copy(labeller.format->notices, std::back_inserter(data.notices));
  }
  scan.report(model, data.notices);

  const LabellingPass pass{options, labeller, pool};
  const bool is_scored = options.is_only_scored || options.only_held_out;
  Split split = split_asked_for(options, files);
  const bool has_own_files = split.by == Split::By::files;
  // Only labelling shows which rows are usable. It is repeated if one side of the split has none.
  for (bool is_done = false; !is_done;) {
    DatasetBuilder train(train_name, options);
    DatasetBuilder held_out(held_out_name, options);
    held_out.keeps_text = options.keeps_held_out_rows;
    held_out.keeps_rows = options.keeps_rows;
    train.keeps_rows = options.keeps_rows && is_scored;
    const std::vector<bool> mask =
        has_own_files ? std::vector(keys.size(), false) : split.held_out_mask(keys);
    // Weights do not apply to rows that are scored.
    const std::vector<int> copies =
        selection.copies(is_scored ? std::vector(keys.size(), true) : mask);
    RowKeys usable = keys;
    pass.run(files.train, train_name, usable, [&](std::int64_t row) {
      return copies[row] > 0 ? RowUse{mask[row] ? &held_out : &train, copies[row]} : RowUse();
    });
    is_done = !split.ensure_both_sides(usable);
    if (!is_done) continue;
    split.count(has_own_files ? other_keys : keys);
    if (has_own_files) {
      pass.run(files.held_out, held_out_name, other_keys,
               [&](std::int64_t) { return RowUse{&held_out}; });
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
  data.record = {options.compat,
                 options,
                 model.allow_special_tokens,
                 split,
                 private_options_of(options, options.datasets),
                 options.kind == RowKind::pairs || options.kind == RowKind::labelled_completions};

  data.digest = digest_of(data.train);
  for (const std::string& name : data.classes) data.digest = hash_text(data.digest, name);
  data.held_out_digest = digest_of(data.held_out);
  note_leaks(data, data.notices);
  return data;
}

}  // namespace kbit::train
