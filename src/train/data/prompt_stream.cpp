#include "train/data/prompt_stream.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <variant>
#include <vector>

#include "base/log.h"
#include "train/data/data_scan.h"
#include "train/data/data_sources.h"
#include "train/data/readers/row_stream.h"

namespace kbit::train {
namespace {

Json prompt_to_send(Sample sample) {
  if (auto* text = std::get_if<TextSample>(&sample)) return text->prompt + text->completion;
  auto& chat = std::get<ChatSample>(sample);
  Json request = std::move(chat.context);
  request["messages"] = std::move(chat.messages);
  return request;
}

/// Returns the selected rows, or nothing if the options select all.
std::optional<RowSelection> selection_to_stream(std::span<const DataFile> files,
                                                const DataOptions& options, ThreadPool& pool,
                                                std::vector<std::string>& notices) {
  const auto is_partial = [](const DataFile& file) {
    return file.source.max_samples != 0 || !file.source.split.empty();
  };
  if (options.max_samples == 0 && std::ranges::none_of(files, is_partial)) return {};
  // The stream repeats the readers' notices.
  std::vector<std::string> repeated;
  RowSelection selection(files, DataScan().add(files, "data", options, pool, repeated),
                         options.seed);
  selection.apply_sources(notices);
  selection.sample(options.max_samples, notices);
  return selection;
}

}  // namespace

PromptStream::PromptStream(DataOptions options) : options_(std::move(options)) {
  options_.ignores_labels = options_.kind == RowKind::classes;
  if (!options_.ignores_labels) options_.kind = RowKind::prompts;
  options_.reads_prefills = true;
  options_.is_only_scored = true;
  options_.max_length = std::numeric_limits<int>::max();
  check_data_options(options_);
  std::vector<std::string> notices;
  files_ = find_data_files(options_, notices);
  mark_files_for_detection(files_, options_);
  if (auto selected = selection_to_stream(files_.train, options_, pool_, notices))
    selection_.emplace(std::move(*selected));
  for (const std::string& notice : notices) log::warning("{}", notice);
}

void PromptStream::read(const std::function<void(StreamedPrompt)>& use) {
  const auto parse = [](const RowPlace& place, Json row) {
    StreamedPrompt streamed{.row = row};
    try {
      streamed.prompt = prompt_to_send(place.reader->read(std::move(row)).sample);
    } catch (const Error& fault) {
      streamed.fault = fault;
    }
    return streamed;
  };
  const auto collect = [&](const RowPlace& place, std::variant<StreamedPrompt, Error> outcome) {
    if (selection_ && !selection_->contains(place.index)) return;
    const auto* fault = std::get_if<Error>(&outcome);
    StreamedPrompt streamed = fault != nullptr ? StreamedPrompt{.fault = *fault}
                                               : std::get<StreamedPrompt>(std::move(outcome));
    streamed.file = place.file->name();
    streamed.line = place.line;
    use(std::move(streamed));
  };
  const std::vector<std::string> notices =
      stream_rows(files_.train, options_, pool_, parse, collect);
  if (std::exchange(has_read_, true)) return;
  for (const std::string& notice : notices) log::warning("{}", notice);
}

}  // namespace kbit::train
