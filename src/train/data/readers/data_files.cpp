#include "train/data/readers/data_files.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "formats/staging.h"
#include "train/data/data_sources.h"

namespace kbit::train {
namespace {

using Names = std::vector<std::string>;

/// Creates an unlinked temporary file, to hold a copy of `name`.
Descriptor temporary_file(const std::string& name) {
  // Unlike /tmp, /var/tmp is rarely a tmpfs.
  std::string path = environment("TMPDIR").value_or("/var/tmp") + "/kbit-data-XXXXXX";
  Descriptor copy(mkstemp(path.data()));
  if (copy.get() < 0) {
    throw system_error("cannot keep a copy of {} as {}", name, path)
        .cure("set TMPDIR to a folder that can be written to");
  }
  unlink(path.c_str());
  return copy;
}

Descriptor copy_of_pipe(int pipe, const std::string& name) {
  Descriptor copy = temporary_file(name);
  std::vector<std::byte> buffer(1 << 20);
  for (ssize_t count = -1; count != 0;) {
    check_interrupt();
    count = read(pipe, buffer.data(), buffer.size());
    if (count < 0 && errno != EINTR) throw system_error("cannot read {}", name);
    if (count > 0) copy.write_all(std::span(buffer).first(count), "the copy of " + name);
  }
  return copy;
}

bool is_data_file(const fs::path& path) {
  constexpr std::array kExtensions{".jsonl", ".ndjson", ".json",    ".csv",
                                   ".tsv",   ".txt",    ".parquet", ".arrow"};
  constexpr std::array kDescriptions{"readme.txt",         "license.txt",       "dataset_info.json",
                                     "dataset_infos.json", "dataset_dict.json", "state.json"};
  return std::ranges::count(kExtensions, extension_of(path)) > 0 &&
         std::ranges::count(kDescriptions, ascii_lower(path.filename().string())) == 0;
}

bool may_be_hub_id(const fs::path& path) {
  const auto parts = std::distance(path.begin(), path.end());
  if (path == "-" || path.is_absolute() || fs::exists(*path.begin())) return false;
  return parts == 2 ? !is_data_file(path) && !fs::exists(path)
                    : parts == 1 && !path.has_extension();
}

void require_existing(const fs::path& path) {
  if (path == "-" || fs::exists(path)) return;
  throw error("{} does not exist", path.string())
      .cure("{}", may_be_hub_id(path) ? "check the path. " + std::string(kCureForOtherSources)
                                      : "check the path");
}

/// Adds the first of `splits` that the data set has. Throws if it has none, unless `is_optional`.
void add_hub_split(const std::string& id, const std::string& config, const Names& splits,
                   bool is_optional, std::vector<DataFile>& to) {
  Descriptor rows = temporary_file(id);
  const std::string split = convert_rows(id, config, splits, rows);
  if (!split.empty())
    return void(to.emplace_back(fmt::format("{} ({})", id, split), std::move(rows)));
  if (is_optional) return;
  throw error("the data set {} has no split named {}", id, splits.front())
      .cure("name one of its own with --dataset-train-split or --dataset-test-split");
}

/// Whether the path has `word` between characters that are not letters.
bool has_word(const std::string& path, const std::string& word) {
  const std::string text = ascii_lower("/" + path + "/");
  const auto is_letter = [&](size_t at) {
    return std::isalpha(static_cast<unsigned char>(text[at])) != 0;
  };
  for (size_t at = text.find(word, 1); at != text.npos; at = text.find(word, at + 1)) {
    if (!is_letter(at - 1) && !is_letter(at + word.size())) return true;
  }
  return false;
}

/// Whether a run wrote this folder, whose JSON files are then not data.
bool is_model_folder(const fs::path& folder) {
  return folder.filename().string().starts_with("checkpoint-") ||
         fs::exists(folder / "adapter_config.json") || fs::exists(folder / "trainer_state.json");
}

/// Returns the first of `splits` in the file's name, or else in the nearest folder's name, or "".
std::string split_of(fs::path file, const Names& splits) {
  for (; !file.empty(); file = file.parent_path()) {
    for (const std::string& split : splits) {
      if (!split.empty() && has_word(file.filename().string(), ascii_lower(split))) return split;
    }
  }
  return {};
}

class DataFolder {
 public:
  DataFolder(fs::path folder, const Names& splits) : folder_(std::move(folder)) {
    for (fs::recursive_directory_iterator entry(folder_), end; entry != end; ++entry) {
      const fs::path& path = entry->path();
      const fs::path inner = path.lexically_relative(folder_);
      if (path.filename().string().starts_with('.') || is_model_folder(path) ||
          path.string().ends_with(kStagingSuffix)) {
        entry.disable_recursion_pending();
      } else if (!entry->is_directory()) {
        left_[inner.string()] =
            is_data_file(path) ? std::optional(split_of(inner, splits)) : std::nullopt;
      }
    }
  }

  /// Takes the files of the first of `splits` that has any. "" matches files that name no split.
  Names take(const Names& splits) {
    Names files;
    for (auto split = splits.begin(); split != splits.end() && files.empty(); ++split) {
      for (const auto& [file, own] : left_) {
        if (own == *split) files.push_back(file);
      }
    }
    for (const std::string& file : files) left_.erase(file);
    return files;
  }

  /// Takes the files of `chosen` if the user named a split, and otherwise those of `usual`.
  Names take(const std::string& chosen, const Names& usual) {
    Names files = take(chosen.empty() ? usual : Names{chosen});
    if (!files.empty() || chosen.empty()) return files;
    throw error("{} has no data file of the split '{}'", folder_.string(), chosen)
        .cure("put that word in a file's name, as in {}.jsonl", chosen);
  }

  void add(const Names& files, std::string_view use, std::vector<DataFile>& to,
           Names& notices) const {
    if (files.empty()) return;
    for (const std::string& file : files) to.emplace_back(folder_ / file);
    notices.push_back(fmt::format("{} from {}: {}", use, folder_.string(), first_few(files)));
  }

  void note_the_rest(Names& notices) const {
    if (left_.empty()) return;
    Names files;
    for (const auto& [file, split] : left_) files.push_back(file);
    notices.push_back(fmt::format("not read from {}: {}", folder_.string(), first_few(files)));
  }

 private:
  fs::path folder_;
  /// The files that have not been taken, with the split of each that is a data file.
  std::map<std::string, std::optional<std::string>> left_;
};

Names held_out_splits() {
  return {"validation", "valid", "val", "dev", "eval", "test"};
}

Names scored_splits() {
  Names splits = held_out_splits();
  splits.insert(splits.end(), {"", "train", "training"});
  return splits;
}

/// Resolves one path after another into the files to train on and those to hold out.
class FileFinder {
 public:
  FileFinder(const DataOptions& options, Names& notices) : options_(options), notices_(notices) {}

  void add(DatasetSource source, const std::string& test_split, bool is_held_out,
           bool has_run_columns) {
    const size_t train_before = files_.train.size();
    const size_t held_out_before = files_.held_out.size();
    const std::string split = split_name(source.split);
    const bool is_scored = is_held_out || options_.is_only_scored;
    // TRL's config files name the split "train" whatever the folder holds.
    const Request request{
        .path = source.path,
        .config = source.name,
        .train_split = split == "train" ? "" : split,
        .test_split = test_split,
        .is_scored = is_scored,
        .holds_out = !is_scored && options_.eval_files.empty() && options_.eval_fraction == 0};
    std::vector<DataFile>& to = is_held_out ? files_.held_out : files_.train;
    if (may_be_hub_id(request.path) && can_convert()) {
      add_hub_id(request, to);
    } else {
      require_existing(request.path);
      const bool is_folder = request.path != "-" && fs::is_directory(request.path);
      is_folder ? add_folder(request, to) : void(to.emplace_back(request.path));
    }
    // The run's own split says what to train on, so its slice does not apply to scored rows.
    const bool is_sliced = !is_scored || source.split != options_.dataset_train_split;
    source.split = is_sliced ? source.split.substr(split.size()) : "";
    for (const std::span<DataFile> added : {std::span(files_.train).subspan(train_before),
                                            std::span(files_.held_out).subspan(held_out_before)}) {
      for (DataFile& file : added) {
        file.source = source;
        file.source_index = sources_;
        file.has_run_columns = has_run_columns;
      }
    }
    ++sources_;
  }

  DataFiles finish() {
    const std::string split = split_name(options_.dataset_train_split);
    if (!has_folder_ && !split.empty() && split != "train")
      notices_.emplace_back(
          spell_options("--dataset-train-split has no effect, since the data is not a folder"));
    if (!has_folder_ && !options_.dataset_test_split.empty())
      notices_.emplace_back(
          spell_options("--dataset-test-split has no effect, since the data is not a folder"));
    if (!has_hub_id_ && !options_.dataset_config.empty())
      notices_.emplace_back(
          spell_options("--dataset-config has no effect, since the data is not from the hub"));
    return std::move(files_);
  }

 private:
  struct Request {
    fs::path path;
    std::string config;
    /// An empty split means the usual ones.
    std::string train_split;
    std::string test_split;
    bool is_scored;
    /// Whether the path's own validation split is held out.
    bool holds_out;
  };

  void add_hub_id(const Request& request, std::vector<DataFile>& to) {
    has_folder_ = has_hub_id_ = true;
    const std::string& test = request.test_split;
    const Names scored =
        test.empty() ? (request.is_scored ? scored_splits() : held_out_splits()) : Names{test};
    const Names trained{request.train_split.empty() ? "train" : request.train_split};
    add_hub_split(request.path, request.config, request.is_scored ? scored : trained, false, to);
    if (request.holds_out)
      add_hub_split(request.path, request.config, scored, test.empty(), files_.held_out);
  }

  void add_folder(const Request& request, std::vector<DataFile>& to) {
    has_folder_ = true;
    // A name that contains two splits, such as train_eval.jsonl, belongs to the one listed first.
    Names splits = scored_splits();
    splits.insert(splits.begin(), {request.test_split, request.train_split});
    DataFolder folder(request.path, splits);
    const Names own = request.is_scored
                          ? folder.take(request.test_split, scored_splits())
                          : folder.take(request.train_split, {"train", "training", ""});
    if (own.empty()) {
      throw error("{} holds no data file to {}", request.path.string(),
                  request.is_scored ? "score" : "train on")
          .cure(
              "give a folder with .jsonl, .json, .csv, .tsv or .txt files, or name their split "
              "with --dataset-train-split");
    }
    folder.add(own, request.is_scored ? "scored" : "trained on", to, notices_);
    if (request.holds_out) {
      folder.add(folder.take(request.test_split, held_out_splits()), "held out", files_.held_out,
                 notices_);
    }
    folder.note_the_rest(notices_);
  }

  const DataOptions& options_;
  Names& notices_;
  DataFiles files_;
  int sources_ = 0;
  bool has_folder_ = false;
  bool has_hub_id_ = false;
};

}  // namespace

std::string extension_of(const fs::path& path) {
  const fs::path lower = ascii_lower(path.filename().string());
  return (lower.extension() == ".gz" ? lower.stem() : lower).extension().string();
}

DataFile::DataFile(const fs::path& path)
    : name_(path == "-" ? "standard input" : path.string()), extension_(extension_of(path)) {
  if (path == "-") {
    if (isatty(STDIN_FILENO) != 0)
      throw error("--data - reads standard input, which is a terminal").cure("pipe a file to it");
    copy_ = std::make_shared<Descriptor>(copy_of_pipe(STDIN_FILENO, name_));
  } else if ((extension_ == ".parquet" || extension_ == ".arrow") && can_convert()) {
    copy_ = std::make_shared<Descriptor>(temporary_file(name_));
    convert_rows(name_, "", {}, *copy_);
    extension_ = ".jsonl";
  } else if (!fs::is_regular_file(path)) {
    copy_ =
        std::make_shared<Descriptor>(copy_of_pipe(Descriptor::open(path, O_RDONLY).get(), name_));
  }
}

DataFile::DataFile(std::string name, Descriptor rows)
    : name_(std::move(name)),
      extension_(".jsonl"),
      copy_(std::make_shared<Descriptor>(std::move(rows))) {}

int DataFile::open() const {
  const int number = dup(copy_ ? copy_->get() : Descriptor::open(name_, O_RDONLY).get());
  if (number < 0) throw system_error("cannot open {}", name_);
  lseek(number, 0, SEEK_SET);
  return number;
}

DataOptions DataFile::options_for(DataOptions run) const {
  static_cast<ColumnOptions&>(run) = source;
  run.files.clear();
  run.datasets.clear();
  return run;
}

DataFiles find_data_files(const DataOptions& options, Names& notices) {
  FileFinder finder(options, notices);
  const DatasetSource usual = usual_source(options);
  const auto add_path = [&](const fs::path& path, bool is_held_out) {
    DatasetSource source = usual;
    source.path = path.string();
    finder.add(std::move(source), options.dataset_test_split, is_held_out, true);
  };
  for (const fs::path& path : options.files) add_path(path, false);
  for (const DatasetSource& entry : options.datasets) {
    // An entry's own split is scored, unless a run's held-out split is what is asked for.
    const std::string own = split_name(entry.split);
    const bool scores_own = options.is_only_scored && !options.only_held_out && !own.empty();
    finder.add(with_defaults(entry, usual),
               scores_own && own != "train" ? own : options.dataset_test_split, false,
               !selects_columns(entry));
  }
  for (const fs::path& path : options.eval_files) add_path(path, true);
  return finder.finish();
}

}  // namespace kbit::train
