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
  /// Looks wherever transformers does. A malformed template is kept until it is chosen.
  static ChatTemplates find(const Repository& repository);
  /// Throws an Error if the template in `file` is malformed.
  static ChatTemplates from_file(const fs::path& file);
  /// Throws an Error if `source` is malformed.
  static ChatTemplates from_source(const std::string& source);

  bool empty() const { return entries_.empty(); }
  /// "tool_use" if it is wanted and exists, otherwise "default".
  const jinja::Template& choose(bool with_tools) const;
  /// The text of "default". Empty if there is none, or it is malformed.
  std::string default_source() const;
  /// The texts of "default" and "tool_use", as far as they exist. Each first sets those of
  /// `variables` that its caller has not.
  std::map<std::string, std::string> sources_with_defaults(const Json& variables) const;

 private:
  struct Entry {
    std::optional<jinja::Template> parsed;
    std::string source;
    /// Why it could not be parsed.
    std::string fault;
  };

  void add(const std::string& name, const Json& source, const fs::path& file);
  /// Reads the member `chat_template`: a string, or a list of names with templates.
  void add_from_json(const fs::path& file);

  std::map<std::string, Entry> entries_;
};

}  // namespace kbit::text
