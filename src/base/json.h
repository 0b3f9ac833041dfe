// JSON for configs, messages and templates. Include <nlohmann/json.hpp> to look inside a value.
#pragma once

#include <filesystem>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

namespace kbit {

/// Keeps keys in order, at the price of linear look-up: not for objects with thousands of keys.
using Json = nlohmann::ordered_json;

/// Throws an Error that names `what` and the place, if `text` is no JSON or is nested too deeply.
Json parse_json(std::string_view text, std::string_view what);
/// Reads a file that must hold a JSON object. Values can take 30 times the memory of their text.
Json read_json_object(const std::filesystem::path& path, size_t most_bytes = 32'000'000);
/// Writes it indented, whole or not at all. Bytes that are no UTF-8 are replaced.
void write_json_file(const std::filesystem::path& path, const Json& json);

}  // namespace kbit
