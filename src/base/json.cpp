#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"

namespace kbit {
namespace {

// Copying and printing a value recurse, so depth must be bounded. The parser's callback could do
// that, but it takes quadratic time on a long array of objects.
void limit_json_depth(std::string_view text, std::string_view what) {
  constexpr int kMaxDepth = 200;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      if (++depth > kMaxDepth) {
        throw error("{} is nested more than {} levels deep", what, kMaxDepth);
      }
    } else if ((c == ']' || c == '}') && depth > 0) {
      --depth;
    }
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  limit_json_depth(text, what);
  try {
    return Json::parse(text);
  } catch (const Json::exception& failure) {
    const std::string_view message = failure.what();
    throw error("{} is not valid JSON: {}", what, message.substr(message.find("] ") + 2, 300))
        .cure("correct it, or fetch it again if it was cut short");
  }
}

Json read_json_object(const fs::path& path) {
  Json json = parse_json(read_file(path), path.string());
  if (!json.is_object()) {
    throw error("{} holds a JSON {}, where an object is expected", path.string(), json.type_name());
  }
  return json;
}

}  // namespace kbit
