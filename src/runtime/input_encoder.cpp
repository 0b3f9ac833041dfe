#include "runtime/input_encoder.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace kbit {

InputEncoder::InputEncoder(InputFormat format) : format_(std::move(format)) {
  const std::optional<int> asked = format_.truncate_prompt_tokens;
  if (asked && *asked < 1 && *asked != -1) {
    throw error("truncate_prompt_tokens is {}", *asked)
        .cure("set it to 1 or more, or to -1 for the most that the model takes");
  }
  if (format_.truncation_side != "right" && format_.truncation_side != "left") {
    throw error("truncation_side is '{:.40}'", format_.truncation_side)
        .cure("set it to right or left");
  }
  if (!asked) return;
  if (*asked > 0) format_.max_tokens = std::min(format_.max_tokens, *asked);
  // The tokens that two different texts have in common are those around them.
  Reservation unlimited;
  const std::vector<TokenId> one = tokenize("a", unlimited);
  const std::vector<TokenId> other = tokenize("0", unlimited);
  trailing_ =
      std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend()).first - one.rbegin();
  if (format_.chat != nullptr) {
    // A template's opening is kept only when the cut starts there.
    if (format_.truncation_side == "left")
      leading_ = std::ranges::mismatch(one, other).in1 - one.begin();
  } else if (format_.add_special_tokens) {
    leading_ = format_.tokenizer->start_ids().size();
  }
}

std::vector<TokenId> InputEncoder::tokenize(std::string_view text, Reservation& memory) const {
  if (format_.chat != nullptr) {
    Json request;
    if (!format_.prompt.empty())
      request["messages"].push_back({{"role", "system"}, {"content", format_.prompt}});
    request["messages"].push_back({{"role", "user"}, {"content", text}});
    request["add_generation_prompt"] = format_.add_generation_prompt;
    return format_.chat->render(request, memory).ids;
  }
  const Reservation working = text::reserve_to_encode(format_.prompt.size() + text.size(), memory);
  std::vector<TokenId> ids =
      format_.tokenizer->encode(format_.prompt + std::string(text), format_.add_special_tokens);
  const std::optional<TokenId> eos = format_.tokenizer->eos_id();
  if (format_.appends_eos && eos && (ids.empty() || ids.back() != *eos)) ids.push_back(*eos);
  return ids;
}

std::vector<TokenId> InputEncoder::encode(std::string_view text, Reservation& memory) const {
  return truncate(tokenize(text, memory), leading_, trailing_);
}

std::vector<TokenId> InputEncoder::encode(std::string_view text) const {
  Reservation unlimited;
  return encode(text, unlimited);
}

std::vector<TokenId> InputEncoder::fit(std::vector<TokenId> ids) const {
  return truncate(std::move(ids), 0, 0);
}

std::vector<TokenId> InputEncoder::truncate(std::vector<TokenId> ids, size_t leading,
                                            size_t trailing) const {
  const std::int64_t excess = std::ssize(ids) - format_.max_tokens;
  if (excess <= 0) return ids;
  if (!format_.truncate_prompt_tokens) {
    // Clients match on OpenAI's wording of this error.
    throw InputTooLong(
        error("an input has {} tokens, but this model's maximum context length is {} tokens",
              ids.size(), format_.max_tokens)
            .cure("shorten it, or set truncate_prompt_tokens to -1"));
  }
  if (std::cmp_greater_equal(leading + trailing, format_.max_tokens)) {
    throw error("truncating to {} leaves no token of the text, since {} are put around it",
                format_.max_tokens, leading + trailing)
        .cure("raise truncate_prompt_tokens");
  }
  const auto first =
      format_.truncation_side == "left" ? ids.begin() + leading : ids.end() - trailing - excess;
  ids.erase(first, first + excess);
  return ids;
}

int InputEncoder::prompt_tokens() const {
  if (format_.prompt.empty() || format_.chat != nullptr) return 0;
  Reservation unlimited;
  const std::vector<TokenId> ids = tokenize("", unlimited);
  const bool ends_in_special = !ids.empty() && format_.tokenizer->is_special(ids.back());
  return static_cast<int>(ids.size()) - (ends_in_special ? 1 : 0);
}

}  // namespace kbit
