#include "text/output/output_format.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include <fmt/core.h>

#include "base/strings.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit::text {
namespace {

/// Returns the fixed texts that an output may contain.
std::vector<std::string_view> fixed_texts(const OutputFormat& format) {
  std::vector<std::string_view> texts;
  if (format.reasoning != Reasoning::none) {
    const ReasoningSyntax& own = *format.reasoning_syntax;
    texts = own.answer_openers;
    texts.insert(texts.end(), {own.opener, own.closer, own.next_message, own.preamble_opener});
  }
  if (format.syntax != nullptr) {
    const ToolSyntax& own = *format.syntax;
    for (const auto* list : {&own.heads, &own.variants.heads, &own.variants.tails,
                             &own.variants.separators, &own.variants.unopened_heads})
      texts.insert(texts.end(), list->begin(), list->end());
    texts.insert(texts.end(), {own.opener, own.bracket, own.tail, own.separator, own.closer,
                               own.arguments.before_key, own.arguments.after_key,
                               own.arguments.after_value, own.arguments.delimiter});
  }
  return texts;
}

/// Returns the text in angle or square brackets that starts `text`, or an empty string.
std::string_view leading_marker(std::string_view text) {
  if (text[0] != '<' && text[0] != '[') return {};
  const size_t end = text.find(text[0] == '<' ? '>' : ']');
  return end != std::string_view::npos ? text.substr(0, end + 1) : std::string_view();
}

}  // namespace

std::string marked_as_special(std::string_view spelling) {
  return fmt::format("{0}{1}{0}", static_cast<char>(kSpecialMark), spelling);
}

void OutputFormat::expect_reasoning(const ReasoningSyntax& expected, const RenderedChat& prompt,
                                    const Tokenizer& tokenizer) {
  reasoning_syntax = &expected;
  reasoning = Reasoning::possible;
  if (expected.has_channels()) return;
  find_special_markers(tokenizer);
  const auto ends_with = [&](std::string_view marker) {
    if (!trim(prompt.text).ends_with(marker)) return false;
    // The text may only spell what has to be a special token.
    const std::string wanted = spelled(marker);
    std::string end;
    for (const TokenId id : std::views::reverse(prompt.ids)) {
      const std::string_view spelling = tokenizer.spelling(id);
      end.insert(0, tokenizer.is_special(id)
                        ? marked_as_special(spelling)
                        : token_bytes(tokenizer.detokenizer_rules(), spelling));
      if (trim(end).empty()) end.clear();
      if (trim(end).size() >= wanted.size()) break;
    }
    return wanted == marker || trim(end).ends_with(wanted);
  };
  if (ends_with(expected.opener)) reasoning = Reasoning::begun;
  if (ends_with(expected.closer)) reasoning = Reasoning::none;
}

void OutputFormat::expect_continuation(std::string_view prefill) {
  if (reasoning != Reasoning::possible) return;
  const ReasoningSyntax& own = *reasoning_syntax;
  if (trim(prefill).empty() && !own.has_channels()) return;
  // Text cannot open a block whose marker is a special token.
  const bool is_open = !own.has_channels() && trim(prefill).starts_with(spelled(own.opener)) &&
                       prefill.find(own.closer) == std::string_view::npos;
  reasoning = is_open ? Reasoning::begun : Reasoning::none;
}

std::vector<TokenId> OutputFormat::find_special_markers(const Tokenizer& tokenizer) {
  special_markers.clear();
  std::vector<TokenId> ids;
  for (std::string_view text : fixed_texts(*this)) {
    for (; !text.empty(); text.remove_prefix(1)) {
      const std::string_view marker = leading_marker(text);
      const std::optional<TokenId> id = marker.empty() ? std::nullopt : tokenizer.id_of(marker);
      if (!id || !tokenizer.is_special(*id) || std::ranges::count(ids, *id) > 0) continue;
      ids.push_back(*id);
      special_markers.push_back(marker);
    }
  }
  return ids;
}

std::string OutputFormat::spelled(std::string_view text) const {
  std::string bytes(text);
  for (const std::string_view marker : special_markers)
    bytes = replace_all(bytes, marker, marked_as_special(marker));
  return bytes;
}

ArgumentSyntax OutputFormat::spelled_arguments() const {
  ArgumentSyntax own = syntax->arguments;
  for (std::string* text : {&own.before_key, &own.after_key, &own.after_value, &own.delimiter})
    *text = spelled(*text);
  return own;
}

}  // namespace kbit::text
