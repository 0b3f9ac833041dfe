#include "train/report/last_turn.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace kbit::train {

LastTurn::LastTurn(const ModelText& text) {
  constexpr std::string_view kQuestion = "0123456789";
  if (!text.chat) return;
  try {
    const std::string prompt =
        text.chat->render(Json::array({{{"role", "user"}, {"content", kQuestion}}})).text;
    const size_t start = prompt.rfind(kQuestion);
    if (start == std::string::npos) return;
    opening_ = prompt.substr(0, start);
    closing_ = prompt.substr(start + kQuestion.size());
  } catch (const Error&) {
    // The prompts of a template that refuses such a chat are shown whole.
  }
}

std::string_view LastTurn::of(std::string_view prompt) const {
  if (closing_.empty() || !prompt.ends_with(closing_)) return prompt;
  prompt.remove_suffix(closing_.size());
  // The turn's header is the end of the opening, whose start may be another system message. A match
  // of fewer bytes than this could be part of the user's text.
  constexpr size_t kMinHeaderBytes = 6;
  for (std::string_view header = opening_; header.size() >= kMinHeaderBytes;
       header.remove_prefix(1)) {
    if (const size_t at = prompt.rfind(header); at != std::string_view::npos)
      return prompt.substr(at + header.size());
  }
  return prompt;
}

}  // namespace kbit::train
