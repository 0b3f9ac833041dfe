#include "train/data/row_reader.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <variant>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/chat/content_parts.h"
#include "train/data/class_labels.h"
#include "train/data/messages.h"
#include "train/data/schema_hints.h"
#include "train/data/skip_flags.h"

namespace kbit::train {
namespace {

/// pandas and datasets can save a whole table as one object, by columns.
bool is_whole_table(const Json& row) {
  const auto is_column = [](const Json& value) {
    return (value.is_object() && !value.empty()) ||
           (value.is_array() && !value.empty() && !value[0].is_object());
  };
  return !row.empty() && std::ranges::all_of(row, is_column);
}

/// Returns the first of `names` that the row has, or "".
std::string first_present(Columns& columns, std::initializer_list<const char*> names) {
  const auto* found =
      std::ranges::find_if(names, [&](const char* name) { return columns.has(name); });
  return found != names.end() ? *found : "";
}

std::string rejected_column(const Schema& schema) {
  return schema.names.back() == "preferred_output" ? "non_preferred_output" : "rejected";
}

/// As in TRL, an implicit prompt is the common prefix, less one space at its end.
void extract_prompt(TextSample& chosen, TextSample& rejected) {
  const std::string& text = chosen.completion;
  const auto common =
      static_cast<size_t>(std::ranges::mismatch(text, rejected.completion).in1 - text.begin());
  const bool is_prefix = common == std::min(text.size(), rejected.completion.size());
  size_t end = utf8::floor_boundary(text, is_prefix ? common - 1 : common);
  if (!is_prefix && end > 0 && text[end - 1] == ' ') --end;
  chosen.prompt = rejected.prompt = text.substr(0, end);
  chosen.completion.erase(0, end);
  rejected.completion.erase(0, end);
}

/// An implicit prompt is the messages that both sides share, short of either's last.
void extract_prompt(ChatSample& chosen, ChatSample& rejected) {
  const size_t most = std::min(chosen.messages.size(), rejected.messages.size()) - 1;
  size_t common = 0;
  while (common < most && chosen.messages[common] == rejected.messages[common]) ++common;
  chosen.prompt_messages = rejected.prompt_messages = common;
}

bool has_question(const ChatSample& chat) {
  for (size_t i = 0; i < chat.prompt_messages; ++i) {
    if (chat.messages[i]["role"] != "system") return true;
  }
  return false;
}

/// A method that scores whole completions has no use for a mask inside one.
void require_unflagged_completion(const ChatSample& chat) {
  for (size_t i = chat.prompt_messages; i < chat.messages.size(); ++i) {
    if (chat.messages[i]["role"] == "assistant" && field_of(chat.messages[i], "weight") == 0) {
      throw error("a message of the completion is marked as not to be trained")
          .cure("remove the flag, since this method scores a completion as a whole");
    }
  }
}

bool read_desirability(const Json& value, const std::string& name) {
  const std::string word =
      value.is_string() ? normalized_name(value.get_ref<const std::string&>()) : "";
  if (value == true || word == "true" || number_in_cell(value) == 1) return true;
  if (value == false || word == "false" || number_in_cell(value) == 0) return false;
  throw error("{} is {}, where true or false is expected", name, shortened(dump_json(value)))
      .cure("mark desirable completions with true; --method classify learns classes");
}

/// Returns the text of an answer that a cell holds as text, as a message or as a list of them.
/// Returns "" for any other value, which reward functions may still read.
std::string answer_in_cell(const Json& cell, CompatVersion compat) {
  const Json& last = cell.is_array() && !cell.empty() ? cell.back() : cell;
  const Json& text =
      last.is_object() ? field_of(last, last.contains("value") ? "value" : "content") : cell;
  return text.is_null() || text.is_structured() ? "" : read_text(text, "the answer", compat);
}

/// Returns the text of the last answer of a sample, or "".
std::string last_answer(const Sample& sample) {
  if (const auto* text = std::get_if<TextSample>(&sample))
    return text->prompt.empty() ? "" : std::string(trim(text->completion));
  const auto& chat = std::get<ChatSample>(sample);
  const Json& last = chat.messages.back();
  const bool is_answer = chat.prompt_messages < chat.messages.size() && last["role"] == "assistant";
  return is_answer ? last["content"].get<std::string>() : "";
}

bool asks_for_prefill(Columns& columns) {
  const Json& flag = columns.take_extra("continue_final_message");
  if (!flag.is_null() && !flag.is_boolean())
    throw error("continue_final_message is neither true nor false");
  return flag == true;
}

}  // namespace

RowReader::RowReader(DataOptions options)
    : options_(std::move(options)), shaper_(options_), schemas_(schemas_to_try(options_)) {
  // These two options shape only the loss of SFT.
  if (options_.kind != RowKind::answers)
    options_.assistant_only_loss = options_.completion_only_loss = true;
}

ParsedRow RowReader::read(Json row) const {
  row = shaper_.renamed(std::move(row));
  if (!shaper_.has_templates() && is_whole_table(row))
    throw error("the row holds whole columns, not one example").cure("{}", kCureForTables);
  Columns columns(row, options_.compat);
  shaper_.render(columns);
  const RowKind kind = options_.kind;
  const bool is_v1 = options_.compat == CompatVersion::v1;
  if (is_v1 && columns.has("completion") && columns.mentions("label") &&
      field_of(row, "label") == false)
    throw error("label is false, which marks an answer that is not to be learned");
  const Schema* schema = schema_of(columns);
  if (schema == nullptr) throw unknown_schema(columns, schemas_, kind, options_.ignores_labels);
  check_intent(row, *schema);

  std::vector<std::string> content = schema->names;
  content.push_back(completion_column(options_));
  const bool is_pair = group_size(kind) == 2 ||
                       (kind == RowKind::labelled_completions &&
                        is_preference(schema->names.back()) && completion_column(options_).empty());
  if (kind != RowKind::answers && !is_pair) content.insert(content.end(), {"label", "kto_tag"});
  ParsedRow parsed{.schema = fmt::format("{}", fmt::join(schema->names, " and ")),
                   .skip_reason = is_v1 ? "" : columns.skip_reason(content),
                   .is_text = schema->is_text};
  if (kind == RowKind::prompts) {
    read_prompt(*schema, columns, parsed);
  } else if (options_.ignores_labels) {
    parsed.sample = schema->read(columns, schema->names, options_);
  } else if (!parsed.skip_reason.empty()) {
    return parsed;
  } else if (is_pair) {
    read_pair(*schema, columns, parsed);
  } else if (kind == RowKind::labelled_completions) {
    read_labelled_completion(*schema, columns, parsed);
  } else if (kind == RowKind::classes) {
    read_class(*schema, columns, parsed);
  } else {
    read_answers(*schema, columns, parsed);
  }
  parsed.is_plain_by_default = std::holds_alternative<TextSample>(parsed.sample) && !options_.raw &&
                               schema->names[0] == "prompt" && !schema->is_text &&
                               kind != RowKind::classes;
  // Reward functions get all columns of a prompt's row, so none of those is unused.
  if (kind == RowKind::prompts) return parsed;
  parsed.unused = columns.unused();
  if (options_.keeps_rows && kind != RowKind::classes)
    parsed.columns = other_columns(columns, last_answer(parsed.sample));
  return parsed;
}

bool RowReader::has_columns(Json row) const {
  try {
    row = shaper_.renamed(std::move(row));
    Columns columns(row, options_.compat);
    shaper_.render(columns);
    const auto is_mentioned = [&](const std::string& name) { return columns.mentions(name); };
    return std::ranges::any_of(schemas_, [&](const Schema& schema) {
      return std::ranges::all_of(schema.names, is_mentioned);
    });
  } catch (const Error&) {
    return false;
  }
}

const Schema* RowReader::schema_of(Columns& columns) const {
  const auto has = [&](const std::string& name) { return columns.has(name); };
  const auto found = std::ranges::find_if(
      schemas_, [&](const Schema& schema) { return std::ranges::all_of(schema.names, has); });
  return found != schemas_.end() ? &*found : nullptr;
}

void RowReader::check_intent(const Json& row, const Schema& schema) const {
  if (options_.compat == CompatVersion::v1 || options_.is_calibration) return;
  if (options_.kind == RowKind::answers && schema.is_text && options_.dataset_text_field.empty() &&
      options_.response_template.empty())
    require_no_target_column(row);
  // Plain text, and columns that the user chose, may come with a picture that they do not need.
  if (options_.compat >= CompatVersion::v3 && !schema.is_text && !names_columns(options_))
    text::require_no_media_members(row, "the column ");
}

void RowReader::read_answers(const Schema& schema, Columns& columns, ParsedRow& parsed) const {
  parsed.sample = schema.read(columns, schema.names, options_);
  parsed.omits_rejected = !names_columns(options_) && is_preference(parsed.schema) &&
                          columns.has(rejected_column(schema));
  if (options_.compat != CompatVersion::v1 && !options_.is_calibration && !schema.is_text)
    parsed.label = columns.untaken("label");
  if (const auto* chat = std::get_if<ChatSample>(&parsed.sample);
      chat != nullptr && !chat->trains_prompt && !chat->has_answer()) {
    parsed.skip_reason = "every answer is marked as not to be trained";
  }
}

void RowReader::read_pair(const Schema& schema, Columns& columns, ParsedRow& parsed) const {
  std::vector<std::string> names = schema.names;
  names.back() = rejected_column(schema);
  if (!columns.has(names.back())) throw missing_column(names.back(), columns.row(), options_.kind);
  // Each side reads the prompt's columns afresh.
  Columns other = columns;
  parsed.sample = schema.read(columns, schema.names, options_);
  Sample& rejected = parsed.rejected.emplace(schema.read(other, names, options_));
  columns.take(names.back());
  if (parsed.sample.index() != rejected.index())
    throw error("only one of {} and {} is a list of messages", schema.names.back(), names.back());
  if (options_.kind == RowKind::scored_pairs && columns.has("margin")) {
    const std::optional<long double> margin = number_in_cell(columns.take("margin"));
    if (!margin || !std::isfinite(static_cast<float>(*margin))) throw error("margin is no number");
    parsed.margin = static_cast<float>(*margin);
  }

  if (auto* text = std::get_if<TextSample>(&parsed.sample)) {
    if (text->prompt.empty()) extract_prompt(*text, std::get<TextSample>(rejected));
    return;
  }
  auto& first = std::get<ChatSample>(parsed.sample);
  auto& second = std::get<ChatSample>(rejected);
  if (schema.names.size() == 1 || !has_question(first) || !has_question(second))
    extract_prompt(first, second);
  if (options_.kind == RowKind::scored_pairs) return;
  if (!has_question(first)) {
    throw error("{} and {} do not start with the same prompt", schema.names.back(), names.back());
  }
  require_unflagged_completion(first);
  require_unflagged_completion(second);
}

void RowReader::read_labelled_completion(const Schema& schema, Columns& columns,
                                         ParsedRow& parsed) const {
  const std::string label = first_present(columns, {"label", "kto_tag"});
  if (label.empty()) throw missing_column("label", columns.row(), options_.kind);
  parsed.label = read_desirability(columns.take(label), label);
  parsed.sample = schema.read(columns, schema.names, options_);
  auto* chat = std::get_if<ChatSample>(&parsed.sample);
  if (chat == nullptr) {
    if (std::get<TextSample>(parsed.sample).prompt.empty())
      throw missing_column("prompt", columns.row(), options_.kind);
    return;
  }
  // As in LLaMA-Factory, the label of a whole conversation judges its last message.
  if (!has_question(*chat)) chat->prompt_messages = chat->messages.size() - 1;
  if (chat->messages.back()["role"] != "assistant")
    throw error("{} does not end with an answer by the assistant", schema.names.back());
  require_unflagged_completion(*chat);
}

void RowReader::read_class(const Schema& schema, Columns& columns, ParsedRow& parsed) const {
  std::string label = completion_column(options_);
  const bool is_named = !label.empty();
  if (!is_named) label = first_present(columns, {"label", "labels", "label_text", "label_name"});
  if (label.empty() || !columns.has(label))
    throw missing_column(is_named ? label : "label", columns.row(), options_.kind);
  parsed.label = read_class_label(columns.take(label), label);
  const std::string name = first_present(columns, {"label_text", "label_name"});
  if (!is_named && !name.empty() && name != label) parsed.label_name = trim(columns.text(name));
  parsed.sample = schema.read(columns, schema.names, options_);
}

void RowReader::read_prompt(const Schema& schema, Columns& columns, ParsedRow& parsed) const {
  parsed.sample = schema.read(columns, schema.names, options_);
  parsed.columns = other_columns(columns, last_answer(parsed.sample));
  if (auto* text = std::get_if<TextSample>(&parsed.sample)) {
    if (text->prompt.empty()) throw missing_column("prompt", columns.row(), options_.kind);
    text->completion.clear();
    return;
  }
  auto& chat = std::get<ChatSample>(parsed.sample);
  const size_t count = chat.messages.size();
  const bool has_prefill = options_.reads_prefills && asks_for_prefill(columns);
  if (has_prefill) chat.context["continue_final_message"] = true;
  // An answer that follows the prefill is the reference.
  const bool ends_in_prefill =
      has_prefill && (count < 2 || chat.messages[count - 2]["role"] != "assistant");
  if (!ends_in_prefill && chat.prompt_messages < count &&
      chat.messages.back()["role"] == "assistant")
    chat.messages.erase(count - 1);
  chat.prompt_messages = chat.messages.size();
  if (!has_question(chat)) throw error("{} has no question, so it is no prompt", schema.names[0]);
}

Json RowReader::other_columns(Columns& columns, std::string answer) const {
  const Json& row = columns.row();
  Json others = Json::object();
  for (const auto& [name, value] : row.items()) {
    if (normalized_name(name) != "prompt") others[name] = value;
  }
  if (const std::string named = completion_column(options_); !named.empty()) {
    if (!columns.has(named)) throw missing_column(named, columns.row(), options_.kind);
    const Json& cell = columns.take(named);
    answer = answer_in_cell(cell, options_.compat);
    others["answer"] = answer.empty() ? cell : Json(answer);
    return others;
  }
  // A completion that KTO data marks as undesirable is no reference.
  const bool is_undesirable = is_row_skip_flag("label", field_of(row, "label")) ||
                              is_row_skip_flag("kto_tag", field_of(row, "kto_tag"));
  if (is_undesirable || !field_of(row, "answer").is_null() || !field_of(row, "solution").is_null())
    return others;
  const std::string cell =
      first_present(columns, {"answer", "solution", "chosen", "completion", "output", "response"});
  if (answer.empty() && !cell.empty()) answer = answer_in_cell(columns.take(cell), options_.compat);
  if (!answer.empty()) others["answer"] = std::move(answer);
  return others;
}

}  // namespace kbit::train
