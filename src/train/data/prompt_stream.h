// Streams the rows of data files as prompts, for batch inference.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/thread_pool.h"
#include "train/data/dataset.h"
#include "train/data/readers/data_files.h"
#include "train/data/row_selection.h"

namespace kbit::train {

struct StreamedPrompt {
  std::string file;
  std::int64_t line = 0;
  /// The row as it is in the file, or null if it cannot be parsed. Numbers keep their source text.
  Json row;
  /// A string for plain text. For a chat it is a request, with `messages` and any of `tools`,
  /// `documents`, `chat_template_kwargs` and `continue_final_message`. Without the last of these, a
  /// last answer in the row is left out.
  Json prompt;
  /// Why the row has no prompt, if it is bad.
  std::optional<Error> fault;
};

/// Reads rows as `RowKind::prompts`, or whole and without labels if the kind is `RowKind::classes`.
/// Do-not-train flags, weights and `max_length` are ignored. Memory does not grow with the data,
/// except by a hash for each row under a slice or a sample.
class PromptStream {
 public:
  explicit PromptStream(DataOptions options);
  PromptStream(const PromptStream&) = delete;
  PromptStream& operator=(const PromptStream&) = delete;

  /// Passes each row to `use`, in file order and on the calling thread. It may be called again,
  /// even for standard input, and logs any warnings only the first time.
  void read(const std::function<void(StreamedPrompt)>& use);

 private:
  DataOptions options_;
  DataFiles files_;
  ThreadPool pool_{1};
  std::optional<RowSelection> selection_;
  bool has_read_ = false;
};

}  // namespace kbit::train
