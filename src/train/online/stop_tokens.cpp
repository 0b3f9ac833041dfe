#include "train/online/stop_tokens.h"

#include <optional>

#include "base/strings.h"
#include "train/data/tokens.h"

namespace kbit::train {
namespace {

/// Returns the last token, white space aside, that the template writes after a final answer, if
/// that is a special or an added one.
std::optional<TokenId> end_of_turn_id(const text::ChatFormat& format,
                                      const text::Tokenizer& tokenizer) {
  constexpr std::string_view kProbe = "mark_A";
  const std::string chat = format.render_sample(R"({"add_generation_prompt": false, "messages": [
      {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "mark_A"}]})");
  const size_t answer = chat.rfind(kProbe);
  if (answer == std::string::npos) return {};
  const std::vector<TokenId> ids =
      tokenizer.encode(trim(std::string_view(chat).substr(answer + kProbe.size())), false);
  if (ids.empty() || tokenizer.is_ordinary(ids.back())) return {};
  return ids.back();
}

}  // namespace

std::vector<TokenId> rollout_stop_ids(const ModelText& text, const std::string& eos_token,
                                      bool has_chats) {
  std::vector<TokenId> ids = EndTokens(text, eos_token).ids();
  if (!has_chats || !text.chat) return ids;
  if (const std::optional<TokenId> id = end_of_turn_id(*text.chat, *text.tokenizer))
    ids.push_back(*id);
  return ids;
}

}  // namespace kbit::train
