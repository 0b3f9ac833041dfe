#include "train/data/row_labeller.h"

#include <algorithm>
#include <span>
#include <utility>
#include <variant>

#include <fmt/format.h>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/strings.h"
#include "text/chat/content_parts.h"
#include "train/data/text_labels.h"

namespace kbit::train {
namespace {

/// Returns the chat format to label with. In v1, a fallback template did not escape closing tags.
text::ChatFormat format_for_version(CompatVersion compat, const TrainingFormat& chosen) {
  if (compat != CompatVersion::v1 || chosen.fallback_template.empty()) return chosen.format;
  std::string source = chosen.fallback_template;
  for (const char* tag : {"tools>", "tool_"})
    source = replace_all(source, fmt::format(R"(.replace('</{0}', '<\\/{0}'))", tag), "");
  return chosen.format.with_template(source);
}

size_t common_prefix_length(const TokenIds& first, const TokenIds& second) {
  return std::ranges::mismatch(first, second).in1 - first.begin();
}

Example example_after_prompt(std::span<const TokenId> ids, size_t prompt) {
  Example example;
  extend(example, ids.first(prompt), false);
  extend(example, ids.subspan(prompt), true);
  return example;
}

std::int64_t untrained_prefix(const Example& example) {
  return std::find(example.trained.begin(), example.trained.end(), true) - example.trained.begin();
}

/// Returns each example's row, with the messages before the example's last answer as the prompt.
std::vector<PromptRow> prompt_rows(const ParsedRow& parsed, std::span<const Example> examples,
                                   RowKind kind) {
  const auto* chat = std::get_if<ChatSample>(&parsed.sample);
  std::vector<size_t> answers;
  for (size_t i = 0; chat != nullptr && kind == RowKind::answers && i < chat->messages.size();
       ++i) {
    if (chat->is_answer(i)) answers.push_back(i);
  }
  std::vector<PromptRow> rows;
  size_t seen = 0;
  for (const Example& example : examples) {
    size_t messages = chat != nullptr ? chat->prompt_messages : 0;
    if (!answers.empty()) {
      seen += chat->trains_prompt ? answers.size() : example.answers().size();
      messages = answers[std::min(seen, answers.size()) - 1];
    }
    rows.push_back(parsed.as_prompt(messages));
    // The row's reference belongs to its last answer.
    if (answers.empty() || messages == answers.back() || !rows.back().columns.is_object()) continue;
    for (const char* name : {"answer", "solution"}) rows.back().columns.erase(name);
  }
  return rows;
}

}  // namespace

RowLabeller::RowLabeller(const DataOptions& options, const ModelText& model, const EndTokens& ends,
                         const DataScan& scan)
    : options_(options), tokenizer_(*model.tokenizer), ends_(ends), classes_(scan.classes) {
  if (!scan.has_chats) return;
  format = choose_format(scan.needs, model, ends, options.compat);
  chats_.emplace(format_for_version(options.compat, *format), tokenizer_, ends, options.compat);
}

LabelledRow RowLabeller::label(ParsedRow parsed, bool keeps_rows, bool keeps_text) const {
  LabelledRow row;
  row.skip_reason = std::move(parsed.skip_reason);
  if (!row.skip_reason.empty()) return row;
  const RowKind kind = options_.kind;
  const Sample& sample = parsed.sample;
  row.is_chat = std::holds_alternative<ChatSample>(sample);
  if (row.is_chat && !chats_) throw error("the file changed while it was read");
  if (keeps_text) row.text = dump_json(parsed.as_json(kind)) + "\n";
  switch (kind) {
    case RowKind::answers:
      add_answers(sample, row);
      break;
    case RowKind::scored_pairs:
      row.margins = {parsed.margin};
      [[fallthrough]];
    case RowKind::pairs:
      add_completions({&sample, &*parsed.rejected}, row);
      break;
    case RowKind::labelled_completions:
      add_completions({&sample}, row);
      if (parsed.rejected) add_completions({&*parsed.rejected}, row);
      row.labels = parsed.rejected ? std::vector{1, 0} : std::vector{parsed.label == true ? 1 : 0};
      break;
    case RowKind::classes:
      row.labels = {classes_.index_of(parsed.label.get<std::string>())};
      extend(row.examples.emplace_back(), whole_ids(sample, /*closes_text=*/false), false);
      break;
    case RowKind::prompts:
      extend(row.examples.emplace_back(), prompt_ids(sample), false);
      break;
  }
  cut(row);
  if (kind == RowKind::prompts || (keeps_rows && kind != RowKind::classes))
    row.prompts = prompt_rows(parsed, row.examples, kind);
  return row;
}

ChatSample RowLabeller::for_format(ChatSample chat) const {
  format->rename_roles(chat);
  // Before v3, a message's media were ignored, but the chat format refuses them.
  if (options_.compat < CompatVersion::v3) {
    for (Json& message : chat.messages) text::erase_media_members(message);
  }
  return chat;
}

TokenIds RowLabeller::prompt_ids(const Sample& sample) const {
  if (const auto* text = std::get_if<TextSample>(&sample))
    return tokenizer_.encode(text->prompt, true);
  ChatSample chat = for_format(std::get<ChatSample>(sample));
  chat.messages = chat.slice(0, chat.prompt_messages);
  return chats_->tokenize(std::move(chat), /*as_prompt=*/true);
}

TokenIds RowLabeller::whole_ids(const Sample& sample, bool closes_text) const {
  if (const auto* chat = std::get_if<ChatSample>(&sample))
    return chats_->tokenize(for_format(*chat), /*as_prompt=*/false);
  const auto& text = std::get<TextSample>(sample);
  const std::string whole = text.prompt + text.completion;
  if (!closes_text) return tokenizer_.encode(whole, true);
  const TokenId end = ends_.default_id();
  const std::string spelling(tokenizer_.spelling(end));
  TokenIds ids = tokenizer_.encode(whole.ends_with(spelling) ? whole : whole + spelling, true);
  if (!ids.empty() && ids.back() == end) return ids;
  // This tokenizer does not recognize the spelling of its EOS token.
  ids = tokenizer_.encode(ends_.strip(whole), true);
  ids.push_back(end);
  return ids;
}

void RowLabeller::add_answers(const Sample& sample, LabelledRow& row) const {
  if (const auto* chat = std::get_if<ChatSample>(&sample)) {
    static_cast<LabelledChat&>(row) = chats_->label(for_format(*chat), options_.max_length);
  } else {
    row.examples = {label_text(std::get<TextSample>(sample), tokenizer_, ends_)};
  }
}

void RowLabeller::add_completions(std::initializer_list<const Sample*> sides,
                                  LabelledRow& row) const {
  std::vector<TokenIds> sequences;
  for (const Sample* side : sides) sequences.push_back(whole_ids(*side, /*closes_text=*/true));
  // A reward model scores whole sequences, so their prompt is only what they share.
  const bool is_scored = options_.kind == RowKind::scored_pairs;
  const TokenIds prompt = is_scored ? sequences.front() : prompt_ids(**sides.begin());
  size_t shared = prompt.size();
  for (const TokenIds& ids : sequences) {
    shared = std::min(shared, common_prefix_length(prompt, ids));
    if (is_scored && !ids.empty()) shared = std::min(shared, ids.size() - 1);
  }
  for (const TokenIds& ids : sequences) {
    if (row.examples.emplace_back(example_after_prompt(ids, shared)).trained_tokens() == 0)
      throw error("the completion has no token to train on");
  }
}

void RowLabeller::cut(LabelledRow& row) const {
  const RowKind kind = options_.kind;
  const std::int64_t limit = options_.max_length;
  std::int64_t prompt = untrained_prefix(row.examples.front());
  for (const Example& example : row.examples) {
    if (example.ids.empty()) throw error("the row has no token");
    row.longest = std::max(row.longest, std::ssize(example.ids));
    // Both halves of a pair that KTO unpairs are kept or dropped together.
    if (kind != RowKind::answers) prompt = std::max(prompt, untrained_prefix(example));
  }
  const bool has_room = kind == RowKind::classes || kind == RowKind::answers || prompt < limit;
  const bool may_truncate =
      kind != RowKind::scored_pairs && options_.excess_length_strategy == "truncate";
  if (!has_room || (row.longest > limit && !may_truncate)) {
    if (!has_room) row.long_prompt = prompt;
    return row.examples.clear();
  }
  for (Example& example : row.examples) {
    example.ids.resize(std::min(limit, std::ssize(example.ids)));
    example.trained.resize(example.ids.size());
  }
  if (kind != RowKind::answers) return;
  std::erase_if(row.examples, [](const Example& example) { return example.trained_tokens() == 0; });
  if (!row.examples.empty()) return;
  if (row.longest <= limit) throw error("the row has no token to train on");
  row.long_prompt = prompt;
}

}  // namespace kbit::train
