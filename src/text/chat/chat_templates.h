#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/json.h"
#include "formats/repository.h"
#include "text/jinja/template.h"

namespace kbit::text {

/// The chat templates of a model, by name.
class ChatTemplates {
 public:
  /// Searches the same files as transformers, and then a GGUF file or tekken.json. A malformed
  /// template fails only when it is chosen.
  static ChatTemplates find(const Repository& repository);
  /// Takes the value of --chat-template. Throws an Error if the template is malformed.
  static ChatTemplates from_option(const std::string& value);
  /// Throws an Error if `source` is malformed.
  static ChatTemplates from_source(const std::string& source);

  bool empty() const { return entries_.empty(); }
  bool has_template_for_tools() const { return entries_.contains("tool_use"); }
  /// Returns "tool_use" if there are tools and it exists, and otherwise "default".
  const jinja::Template& choose(bool with_tools) const;
  /// Whether that template must be given each content as a list of parts.
  bool needs_parts(bool with_tools) const { return entry_for(with_tools).needs_parts; }
  /// Returns the source of "default", or an empty string if it is absent or malformed.
  std::string default_source() const;
  /// Returns the sources of "default" and "tool_use", where they exist. Each gets a prelude that
  /// sets any of `variables` that its caller leaves undefined.
  std::map<std::string, std::string> sources_with_defaults(const Json& variables) const;

 private:
  struct Entry {
    std::optional<jinja::Template> parsed;
    std::string source;
    /// The parse error, if `parsed` is empty.
    std::string fault;
    bool needs_parts = false;
  };

  static Entry parse(const std::string& source);
  const Entry& entry_for(bool with_tools) const;
  void add(const std::string& name, const Json& source, const fs::path& file);
  /// Reads the member `chat_template`: a string, or a list of names with templates.
  void add_from_json(const fs::path& file);

  std::map<std::string, Entry> entries_;
};

/// Whether a value of --chat-template is the template's text, and not the name of its file.
bool is_inline_template(const std::string& value);
/// Returns the text of the template that a value of --chat-template gives.
std::string read_template_option(const std::string& value);

}  // namespace kbit::text
