#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"

namespace kbit {

Json parse_json(std::string_view text, std::string_view what) {
  // Copying and printing a value recurse, so depth must be bounded here.
  constexpr int kMaxDepth = 200;
  try {
    return Json::parse(text, [&](int depth, Json::parse_event_t, Json&) {
      if (depth > kMaxDepth) throw error("{} is nested more than {} levels deep", what, kMaxDepth);
      return true;
    });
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
