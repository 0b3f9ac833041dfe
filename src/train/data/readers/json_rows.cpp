// Splits JSON into rows without parsing it, so that a file is never in memory whole.
#include <algorithm>
#include <optional>
#include <string_view>

#include "base/strings.h"
#include "train/data/readers/rows.h"
#include "train/data/schemas.h"

namespace kbit::train {
namespace {

constexpr size_t kNoEnd = std::string_view::npos;

/// Returns where the string that opens at `at` closes. A line break ends it too, which keeps a
/// stray quote from spoiling the rows after it.
size_t string_end(std::string_view text, size_t at) {
  for (++at; at < text.size(); ++at) {
    if (text[at] == '"' || text[at] == '\n') return at;
    if (text[at] == '\\') ++at;
  }
  return kNoEnd;
}

/// Returns the length of the value that `text` starts with, or kNoEnd.
size_t value_length(std::string_view text) {
  std::int64_t depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      at = string_end(text, at);
      if (at == kNoEnd) break;
      if (depth == 0) return at + 1;
    } else if (c == '{' || c == '[') {
      ++depth;
    } else if (c == '}' || c == ']' || (depth == 0 && (c == ',' || c == '\n'))) {
      if (depth == 0) return std::max<size_t>(at, 1);
      if (--depth == 0) return at + 1;
    }
  }
  return kNoEnd;
}

class JsonRows {
 public:
  JsonRows(TextSource& source, const DataOptions& options, const RowSink& sink)
      : source_(source), options_(options), sink_(sink) {}

  void read() {
    skip_preamble();
    if (has_a_row_on_each_line()) return read_lines();
    if (source_.peek(1) == "{" && holds_list_of_rows()) read_wrapper();
    while (!next().empty()) next() == "[" ? read_list() : read_row();
  }

 private:
  /// Skips white space and commas, and returns the next character.
  std::string_view next() {
    for (source_.skip_space(); source_.peek(1) == ","; source_.skip_space()) source_.skip(1);
    return source_.peek(1);
  }

  /// Skips comments, and the Markdown fence that pasted JSON starts with.
  void skip_preamble() {
    for (source_.skip_space();
         source_.peek(1) == "#" || source_.peek(2) == "//" || source_.peek(3) == "```";
         source_.skip_space()) {
      sink_.notice(fmt::format("line {} of {} is a comment, and is not read", source_.line(),
                               source_.name()));
      source_.take_through("\n");
    }
  }

  /// Returns the first line and some of the text after it, without reading much further ahead.
  std::string_view peek_past_first_line() {
    for (size_t wanted = 1 << 14;; wanted = std::min(4 * wanted, kMaxRowBytes)) {
      const std::string_view text = source_.peek(wanted);
      const size_t end = text.find('\n');
      const bool is_all = text.size() < wanted || wanted == kMaxRowBytes;
      if (is_all || (end != kNoEnd && !trim(text.substr(end)).empty())) return text;
    }
  }

  bool has_a_row_on_each_line() {
    const std::string_view text = peek_past_first_line();
    if (!text.starts_with('{') && !text.starts_with('[')) return true;
    const size_t end = text.find('\n');
    if (end == kNoEnd) return false;
    const std::string_view first = trim(text.substr(0, end));
    const std::string_view rest = trim(text.substr(end));
    if (text.starts_with('[')) {
      const bool is_chat = first.find(R"("role")") < first.find('[', 1) ||
                           first.find(R"("from")") < first.find('[', 1);
      return is_chat && value_length(first) == first.size() && rest.starts_with('[');
    }
    // The first row may be broken, or be followed by one that is.
    if (value_length(first) == first.size()) return !rest.empty();
    return rest.starts_with('{') && !first.ends_with('[') && !first.ends_with(',');
  }

  /// Whether a member named `key`, whose text starts with `value`, is a list of rows.
  bool is_list_of_rows(std::string_view key, std::string_view value) const {
    return value.starts_with('[') && trim(value.substr(1)).starts_with('{') &&
           !is_known_column(key.substr(1, key.size() - 2), options_);
  }

  /// Whether the next object wraps a list of rows, rather than being a row itself.
  bool holds_list_of_rows() {
    std::string_view rest = source_.peek(kMaxRowBytes).substr(1);
    std::vector<std::string> keys;
    for (rest = trim(rest); rest.starts_with('"'); rest = trim(rest.substr(1))) {
      const std::string_view key = rest.substr(0, value_length(rest));
      rest = trim(rest.substr(key.size()));
      if (!rest.starts_with(':')) break;
      rest = trim(rest.substr(1));
      if (is_list_of_rows(key, rest)) return !matches_schema(keys, options_);
      keys.emplace_back(key.substr(1, key.size() - 2));
      rest = trim(rest.substr(std::min(value_length(rest), rest.size())));
      if (!rest.starts_with(',')) break;
    }
    return false;
  }

  std::string_view take_value() {
    return source_.take([](std::string_view text, bool) { return value_length(text); });
  }

  void add(std::int64_t line, std::string_view text) const {
    sink_.add({line, text.size(), Record::JsonText{std::string(text)}});
  }

  void read_row() {
    const std::int64_t line = source_.line();
    add(line, take_value());
  }

  void read_lines() {
    for (source_.skip_space(); !source_.peek(1).empty(); source_.skip_space()) {
      const std::int64_t line = source_.line();
      const std::string_view text = trim(source_.take_through("\n"));
      // A list that was written by hand leaves its commas behind.
      add(line, text.ends_with("},") ? text.substr(0, text.size() - 1) : text);
    }
  }

  /// Consumes `closing` if it comes next, and returns whether it did.
  bool closes(std::string_view closing, std::int64_t opened_at) {
    if (next().empty()) {
      throw error("{} ends before the {} that closes what line {} opens", source_.name(), closing,
                  opened_at)
          .cure("fetch it again if it was cut short, or look for a stray quote or bracket");
    }
    if (next() != closing) return false;
    source_.skip(1);
    return true;
  }

  void read_list() {
    const std::int64_t line = source_.line();
    for (source_.skip(1); !closes("]", line);) read_row();
  }

  void read_wrapper() {
    const std::int64_t line = source_.line();
    std::optional<std::string> chosen;
    std::vector<std::string> others;
    for (source_.skip(1); !closes("}", line);) {
      const std::string key(take_value());
      if (next() == ":") source_.skip(1);
      source_.skip_space();
      if (!is_list_of_rows(key, source_.peek(256))) {
        take_value();
        others.push_back(key);
        continue;
      }
      if (chosen) {
        throw error("{} has lists of rows under both {} and {}", source_.name(), *chosen, key)
            .cure("save each as a file of its own, for --data and --eval-data");
      }
      chosen = key;
      read_list();
    }
    if (!chosen || others.empty()) return;
    sink_.notice(fmt::format("the rows of {} are those under {}; not read: {}", source_.name(),
                             *chosen, first_few(others)));
  }

  TextSource& source_;
  const DataOptions& options_;
  const RowSink& sink_;
};

}  // namespace

void read_json_rows(TextSource& source, const DataOptions& options, const RowSink& sink) {
  JsonRows(source, options, sink).read();
}

}  // namespace kbit::train
