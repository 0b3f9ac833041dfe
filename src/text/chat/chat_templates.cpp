#include "text/chat/chat_templates.h"

#include <algorithm>
#include <cctype>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/utf8.h"
#include "text/chat/content_parts.h"
#include "text/tokenizer/formats/gguf_tokenizer.h"
#include "text/tokenizer/formats/tokenizer_files.h"

namespace kbit::text {
namespace {

std::string jinja_literal(const Json& value) {
  if (!value.is_structured()) return value.is_null() ? "none" : value.dump();
  std::vector<std::string> items;
  for (const auto& [key, item] : value.items())
    items.push_back((value.is_object() ? Json(key).dump() + ": " : "") + jinja_literal(item));
  return fmt::format(fmt::runtime(value.is_object() ? "{{ {} }}" : "[{}]"), fmt::join(items, ", "));
}

bool is_jinja_name(const std::string& name) {
  const auto is_part = [](unsigned char c) { return c == '_' || std::isalnum(c) != 0; };
  return !name.empty() && std::isdigit(static_cast<unsigned char>(name[0])) == 0 &&
         std::ranges::all_of(name, is_part);
}

}  // namespace

ChatTemplates ChatTemplates::find(const Repository& repository) {
  ChatTemplates templates;
  for (const auto& [name, path] :
       {std::pair("default", "chat_template.jinja"),
        std::pair("default", "additional_chat_templates/default.jinja"),
        std::pair("tool_use", "additional_chat_templates/tool_use.jinja")}) {
    if (const auto file = repository.find(path)) templates.add(name, read_file(*file), *file);
  }
  for (const char* path : {"tokenizer_config.json", "chat_template.json"}) {
    if (!templates.empty()) break;
    if (const auto file = repository.find(path)) templates.add_from_json(*file);
  }
  if (const auto tokenizer = GgufTokenizer::of(repository); tokenizer && templates.empty()) {
    for (const auto& [name, source] : tokenizer->chat_templates()) {
      templates.add(name, source, repository.name());
      if (source.find('{') != std::string::npos) continue;
      templates.entries_[name] = {
          .fault = fmt::format("the chat template in {} is only a name of llama.cpp's, '{:.100}'",
                               repository.name(), source)};
    }
  }
  // An adapter's tokenizer_config.json may lack the template that lies in its base's.
  if (const auto base = repository.underneath(); base && templates.empty()) return find(*base);
  if (templates.empty() && has_only_tekken(repository)) {
    if (const std::string source = chat_template_of_tekken(repository); !source.empty())
      return from_source(source);
  }
  return templates;
}

bool is_inline_template(const std::string& value) {
  std::error_code not_a_path;
  return (value.find("{{") != std::string::npos || value.find("{%") != std::string::npos) &&
         !fs::exists(value, not_a_path);
}

std::string read_template_option(const std::string& value) {
  return is_inline_template(value) ? value : read_file(value);
}

ChatTemplates ChatTemplates::from_option(const std::string& value) {
  ChatTemplates templates;
  templates.add("default", read_template_option(value),
                is_inline_template(value) ? spell_options("--chat-template") : value);
  templates.choose(false);
  return templates;
}

ChatTemplates ChatTemplates::from_source(const std::string& source) {
  ChatTemplates templates;
  templates.entries_["default"] = parse(source);
  return templates;
}

std::string ChatTemplates::default_source() const {
  const auto found = entries_.find("default");
  return found != entries_.end() ? found->second.source : "";
}

std::map<std::string, std::string> ChatTemplates::sources_with_defaults(
    const Json& variables) const {
  std::string defaults;
  for (const auto& [name, value] : variables.items()) {
    if (!is_jinja_name(name)) {
      throw error("chat_template_kwargs has the key '{}', which no template can read", name)
          .cure("use letters, digits and underscores");
    }
    defaults += fmt::format("{{%- if {0} is not defined %}}{{%- set {0} = {1} %}}{{%- endif %}}\n",
                            name, jinja_literal(value));
  }
  std::map<std::string, std::string> sources;
  for (const char* name : {"default", "tool_use"}) {
    const auto found = entries_.find(name);
    if (found != entries_.end() && found->second.parsed)
      sources[name] = defaults + found->second.source;
  }
  return sources;
}

ChatTemplates::Entry ChatTemplates::parse(const std::string& source) {
  const jinja::Template parsed(source);
  return {.parsed = parsed, .source = source, .needs_parts = renders_only_parts(parsed, source)};
}

const ChatTemplates::Entry& ChatTemplates::entry_for(bool with_tools) const {
  const auto chosen =
      entries_.find(with_tools && has_template_for_tools() ? "tool_use" : "default");
  if (chosen == entries_.end()) {
    std::vector<std::string_view> names;
    names.reserve(entries_.size());
    for (const auto& [name, entry] : entries_) names.push_back(name);
    throw error("the model has no default chat template, only: {}", fmt::join(names, ", "))
        .cure("give one with --chat-template FILE");
  }
  return chosen->second;
}

const jinja::Template& ChatTemplates::choose(bool with_tools) const {
  const Entry& entry = entry_for(with_tools);
  if (entry.parsed) return *entry.parsed;
  throw Error(entry.fault, spell_options("correct it, or give another with --chat-template FILE"));
}

void ChatTemplates::add(const std::string& name, const Json& source, const fs::path& file) {
  Entry entry;
  try {
    if (!source.is_string()) throw error("it is a JSON {}, not a string", source.type_name());
    const auto& text = source.get_ref<const std::string&>();
    utf8::require_valid(text, "it");
    entry = parse(text);
  } catch (const Error& failure) {
    entry.fault =
        fmt::format("the chat template in {} cannot be used: {}", file.string(), failure.cause());
  }
  entries_[name] = std::move(entry);
}

void ChatTemplates::add_from_json(const fs::path& file) {
  const Json field = read_json_object(file).value("chat_template", Json());
  const auto is_named = [](const Json& item) {
    return item.contains("name") && item["name"].is_string();
  };
  if (field.is_array() && std::all_of(field.begin(), field.end(), is_named)) {
    for (const Json& item : field) {
      add(item["name"].get<std::string>(), item.value("template", Json()), file);
    }
  } else if (!field.is_null()) {
    add("default", field, file);
  }
}

}  // namespace kbit::text
