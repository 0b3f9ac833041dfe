#include "engine/grammar/schema/references.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <set>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "engine/grammar/schema/values.h"

namespace kbit::grammar {
namespace {

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = 0;
    const char* digits = text.data() + i + 1;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += is_escape ? static_cast<char>(byte) : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

/// Splits a URI before its `#`.
std::pair<std::string_view, std::string_view> split_fragment(std::string_view uri) {
  const size_t hash = std::min(uri.find('#'), uri.size());
  return {uri.substr(0, hash), uri.substr(hash)};
}

/// Resolves a URI without a fragment against `base`, as in RFC 3986.
std::string absolute_uri(const std::string& base, std::string_view uri) {
  if (uri.empty()) return base;
  if (uri.find(':') < uri.find('/')) return std::string(uri);
  const size_t authority = base.find("://");
  const size_t path =
      authority == std::string::npos ? 0 : std::min(base.find('/', authority + 3), base.size());
  const std::filesystem::path old = path > 0 && path == base.size() ? "/" : base.substr(path);
  return base.substr(0, path) + (old.parent_path() / uri).lexically_normal().string();
}

const std::string* text_of_keyword(const Json& schema, const char* keyword) {
  const Json* value = keyword_of(schema, keyword);
  return value != nullptr ? value->get_ptr<const std::string*>() : nullptr;
}

}  // namespace

const Json* find_by_pointer(const Json& root, std::string_view fragment) {
  if (!fragment.starts_with('#')) return nullptr;
  try {
    return &root.at(Json::json_pointer(percent_decoded(fragment.substr(1))));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

References::References(const Json& document, int draft, WorkBudget& budget)
    : draft_(draft), budget_(budget), root_base_(&identified_.emplace("", &document).first->first) {
  root_base_ = identify(document, root_base_);
  scan(document, &identified_.begin()->first, false);
}

const std::string* References::identify(const Json& schema, const std::string* base) {
  const auto note = [&](std::string uri) {
    budget_.keep(96 + 16 * uri.size());
    return &identified_.emplace(std::move(uri), &schema).first->first;
  };
  const std::string* id = text_of_keyword(schema, draft_ == 4 ? "id" : "$id");
  // Up to draft 7, nothing beside a reference counts.
  const bool is_root = identified_.begin()->second == &schema;
  if (id != nullptr && (draft_ > 7 || is_root || !schema.contains("$ref"))) {
    const auto [address, fragment] = split_fragment(*id);
    if (!address.empty()) base = note(absolute_uri(*base, address));
    if (fragment.size() > 1) note(*base + std::string(fragment));
  }
  if (const std::string* anchor = text_of_keyword(schema, "$anchor")) note(*base + "#" + *anchor);
  return base;
}

void References::scan(const Json& value, const std::string* base, bool is_map) {
  static const std::set<std::string_view> kData{"const", "default", "enum", "example", "examples"};
  static const std::set<std::string_view> kMaps{
      "$defs",     "definitions", "dependencies", "dependentSchemas", "patternProperties",
      "properties"};
  budget_.spend(1);
  if (value.is_array()) {
    for (const Json& item : value) scan(item, base, false);
  }
  if (!value.is_object()) return;
  if (!is_map) base = identify(value, base);
  for (const auto& [key, member] : value.get_ref<const Json::object_t&>()) {
    if (!is_map && key == "$ref") {
      budget_.keep(64);
      bases_[&value] = base;
    }
    if (is_map || !kData.contains(key)) scan(member, base, !is_map && kMaps.contains(key));
  }
}

const Json& References::target_of(const Json& schema) {
  const auto& reference = schema.at("$ref").get_ref<const std::string&>();
  const auto known_base = bases_.find(&schema);
  const std::string* base = known_base != bases_.end() ? known_base->second : root_base_;
  budget_.spend_on_text(reference.size());
  const Json*& target = targets_[{base, reference}];
  if (target != nullptr) return *target;

  // Following a pointer searches objects linearly, at most once through the document.
  budget_.keep(96);
  budget_.spend(base->size() + (bases_.size() + identified_.size()) / 64);
  const auto [address, fragment] = split_fragment(reference);
  const bool is_anchor = fragment.size() > 1 && fragment[1] != '/';
  const auto found =
      identified_.find(absolute_uri(*base, address) + std::string(is_anchor ? fragment : ""));
  if (found != identified_.end()) {
    const bool is_whole = is_anchor || fragment.empty();
    target = is_whole ? found->second : find_by_pointer(*found->second, fragment);
  }
  if (target != nullptr) return *target;
  throw error("the schema keyword '$ref' has the value {}, which is not in the schema{}",
              dump_json(reference), base != root_base_ ? " that the nearest '$id' names" : "")
      .cure("point within it, as in \"#/$defs/Name\"");
}

}  // namespace kbit::grammar
