#include "formats/gguf/file_names.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>

#include <fmt/ranges.h>
#include <fnmatch.h>

#include "base/error.h"
#include "base/strings.h"

namespace kbit::gguf {
namespace {

constexpr std::string_view kExtension = ".gguf";
constexpr std::string_view kPartSuffix = "-00001-of-00002.gguf";

/// Returns the number of parts that a name's suffix gives, or nothing if it has no such suffix.
std::optional<int> part_count(std::string_view file) {
  if (file.size() < kPartSuffix.size() || !file.ends_with(kExtension)) return {};
  const std::string_view suffix = file.substr(file.size() - kPartSuffix.size());
  if (suffix[0] != '-' || suffix.substr(6, 4) != "-of-") return {};
  const int number = to_number<int>(suffix.substr(1, 5)).value_or(0);
  const int count = to_number<int>(suffix.substr(10, 5)).value_or(0);
  return number >= 1 && number <= count ? std::optional(count) : std::nullopt;
}

std::string_view stem_of(std::string_view file) {
  return file.substr(0, file.size() - (part_count(file) ? kPartSuffix : kExtension).size());
}

std::string_view without_folder(std::string_view file) {
  return file.substr(file.rfind('/') + 1);
}

// An underscore may come before a word, but continues one: Q4_K is not a word of Q4_K_M.
constexpr std::string_view kWordEnds = "-./ ";

bool starts_word(std::string_view text, size_t at) {
  return at == 0 || std::isalnum(static_cast<unsigned char>(text[at - 1])) == 0;
}

bool has_words(std::string_view text, std::string_view words) {
  for (size_t at = 0; (at = text.find(words, at)) != std::string_view::npos; ++at) {
    const size_t end = at + words.size();
    if (starts_word(text, at) && std::min(text.find_first_of(kWordEnds, end), text.size()) == end)
      return true;
  }
  return false;
}

bool is_model_file(std::string_view file) {
  if (!has_extension(file)) return false;
  const std::string name = ascii_lower(without_folder(file));
  // macOS leaves a hidden "._" file beside each one on a foreign disk.
  if (name.starts_with('.') || name.starts_with("mtp-") || name.find("mmproj") != std::string::npos)
    return false;
  // The name of a model may say that it was quantized with an importance matrix.
  return name.find("imatrix") == std::string::npos || !quantization_in(name).empty();
}

/// Returns for each model a tag that names it alone.
std::vector<std::string> tags_of(std::span<const std::string> models) {
  std::vector<std::string> tags;
  for (const std::string& model : models) {
    const std::string own = quantization_in(model);
    const bool is_unique = !own.empty() && std::ranges::count(models, own, quantization_in) == 1;
    tags.push_back(is_unique ? own : model);
  }
  return tags;
}

}  // namespace

bool has_extension(std::string_view file) {
  return ascii_lower(file).ends_with(kExtension);
}

std::vector<std::string> parts_of(const std::string& file) {
  const std::optional<int> count = part_count(file);
  if (!count) return {file};
  std::vector<std::string> parts;
  for (int number = 1; number <= *count; ++number)
    parts.push_back(fmt::format("{}-{:05}-of-{:05}{}", stem_of(file), number, *count, kExtension));
  return parts;
}

std::string quantization_in(std::string_view name) {
  std::string upper(name);
  for (char& c : upper) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  for (size_t at = upper.size(); at-- > 0;) {
    if (!starts_word(upper, at)) continue;
    const std::string word = upper.substr(at, upper.find_first_of(kWordEnds, at) - at);
    for (const char* pattern :
         {"Q[1-8]_*", "[IT]Q[1-8]_*", "F16", "BF16", "FP16", "F32", "FP32", "MXFP4*", "NVFP4*"}) {
      if (fnmatch(pattern, word.c_str(), 0) != 0) continue;
      // Unsloth marks its own mixes so, and may publish the plain one beside them.
      return std::string_view(upper).substr(0, at).ends_with("UD-") ? "UD-" + word : word;
    }
  }
  return {};
}

std::vector<std::string> models_among(std::span<const std::string> files) {
  std::map<std::string_view, std::string> by_stem;
  for (const std::string& file : files) {
    if (!is_model_file(file)) continue;
    // Some repositories have a model both whole and in parts.
    std::string& chosen = by_stem[stem_of(file)];
    if (chosen.empty() || !part_count(file)) chosen = file;
  }
  std::vector<std::string> models;
  models.reserve(by_stem.size());
  for (const auto& [stem, file] : by_stem) models.push_back(file);
  return models;
}

std::string choose_model(std::span<const std::string> models, std::string_view tag,
                         std::string_view repository) {
  const std::string wanted = ascii_lower(tag);
  std::vector<std::string> exact;
  std::vector<std::string> loose;
  for (const std::string& model : models) {
    const std::string name = ascii_lower(model);
    if (tag.empty() || wanted == name || wanted == ascii_lower(quantization_in(model))) {
      exact.push_back(model);
    } else if (has_words(name, wanted)) {
      loose.push_back(model);
    }
  }
  const std::vector<std::string>& found = exact.empty() ? loose : exact;
  if (found.size() == 1) return found.front();
  if (models.empty()) {
    throw error("{} has no GGUF model, so ':{}' selects nothing", repository, tag)
        .cure("drop that, or name a repository of GGUF files");
  }
  const std::vector<std::string> tags = tags_of(found.empty() ? models : found);
  const std::string problem = tag.empty()     ? "several GGUF models"
                              : found.empty() ? fmt::format("no GGUF model for '{}'", tag)
                                              : fmt::format("several GGUF models for '{}'", tag);
  throw error("{} has {}", repository, problem)
      .cure("choose one, as in {}:{}, from {}", repository,
            std::ranges::count(tags, "Q4_K_M") > 0 ? "Q4_K_M" : tags.front(),
            fmt::join(tags, ", "));
}

}  // namespace kbit::gguf
