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
  if (auto* text = std::get_if<TextSample>(&sample)) return std::move(text->prompt);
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

void stream_prompts(DataOptions options, const std::function<void(StreamedPrompt)>& use) {
  options.kind = RowKind::prompts;
  options.is_only_scored = true;
  options.max_length = std::numeric_limits<int>::max();
  check_data_options(options);
  std::vector<std::string> notices;
  DataFiles files = find_data_files(options, notices);
  mark_files_for_detection(files, options);
  ThreadPool pool(1);
  const std::optional<RowSelection> selection =
      selection_to_stream(files.train, options, pool, notices);
  for (const std::string& notice : notices) log::warning("{}", notice);

  const auto read = [](const RowPlace& place, Json row) {
    StreamedPrompt streamed{.row = row};
    try {
      streamed.prompt = prompt_to_send(place.reader->read(std::move(row)).sample);
    } catch (const Error& fault) {
      streamed.fault = fault;
    }
    return streamed;
  };
  const auto collect = [&](const RowPlace& place, std::variant<StreamedPrompt, Error> outcome) {
    if (selection && !selection->contains(place.index)) return;
    const auto* fault = std::get_if<Error>(&outcome);
    StreamedPrompt streamed = fault != nullptr ? StreamedPrompt{.fault = *fault}
                                               : std::get<StreamedPrompt>(std::move(outcome));
    streamed.file = place.file->name();
    streamed.line = place.line;
    use(std::move(streamed));
  };
  for (const std::string& notice : stream_rows(files.train, options, pool, read, collect))
    log::warning("{}", notice);
}

}  // namespace kbit::train
