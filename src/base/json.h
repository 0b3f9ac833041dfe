// JSON for configs, messages and templates. Include <nlohmann/json.hpp> to look inside a value.
#pragma once

#include <filesystem>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

namespace kbit {

/// This type keeps keys in order, so look-up is linear. Avoid it for thousands of keys.
using Json = nlohmann::ordered_json;

/// Throws an Error that names `what` and the position, if `text` is invalid or nested too deeply.
Json parse_json(std::string_view text, std::string_view what);
/// Reads a file that must hold a JSON object. Values can take 30 times the memory of their text.
Json read_json_object(const std::filesystem::path& path, size_t most_bytes = 32'000'000);
/// Writes indented JSON atomically. Invalid UTF-8 is replaced.
void write_json_file(const std::filesystem::path& path, const Json& json);

}  // namespace kbit
