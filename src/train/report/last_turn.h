#pragma once

#include <string>
#include <string_view>

#include "train/data/dataset.h"

namespace kbit::train {

/// Takes the chat template's markup off a rendered prompt, to show what the user asked.
class LastTurn {
 public:
  LastTurn() = default;
  explicit LastTurn(const ModelText& text);

  /// Returns the whole prompt if it does not end as a chat's does.
  std::string_view of(std::string_view prompt) const;

 private:
  /// What the template writes before and after the text of a lone user message.
  std::string opening_;
  std::string closing_;
};

}  // namespace kbit::train
