#include "text/chat/content_parts.h"

#include <array>
#include <string>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace kbit::text {
namespace {

constexpr auto kMedia = std::to_array<std::string_view>({"image", "audio", "video"});

Error unsupported_medium(std::string_view name, std::string_view medium) {
  return error("{} is {} input, which is not supported", name, medium)
      .cure("remove it, since kbit runs only the text model");
}

}  // namespace

void require_text_part(const Json& part, std::string_view name) {
  const auto type = part.find("type");
  if (type == part.end() || !type->is_string())
    return require_no_media_members(part, fmt::format("{}.", name));
  for (const std::string_view medium : kMedia) {
    if (type->get_ref<const std::string&>().find(medium) != std::string::npos)
      throw unsupported_medium(name, medium);
  }
}

void require_no_media_members(const Json& object, std::string_view prefix) {
  for (const std::string_view medium : kMedia) {
    for (const char* ending : {"", "s"}) {
      const std::string key = fmt::format("{}{}", medium, ending);
      const auto found = object.find(key);
      if (found == object.end()) continue;
      if (found->is_string() ? !found->get_ref<const std::string&>().empty()
                             : found->is_structured() && !found->empty())
        throw unsupported_medium(fmt::format("{}{}", prefix, key), medium);
    }
  }
}

void erase_media_members(Json& object) {
  for (const std::string_view medium : kMedia) {
    for (const char* ending : {"", "s"}) object.erase(fmt::format("{}{}", medium, ending));
  }
}

bool renders_only_parts(const jinja::Template& parsed, std::string_view source) {
  // Most templates never read a part's text, or test for a string first. They need no trial.
  const auto mentions = [&](std::string_view word) { return source.find(word) != source.npos; };
  if (mentions("string") || !(mentions("['text']") || mentions("[\"text\"]") || mentions(".text")))
    return false;
  constexpr const char* kMark = "kbit_mark";
  Json variables = Json::object();
  variables["messages"] = Json::array({Json{{"role", "user"}, {"content", kMark}}});
  const auto prints_mark = [&] {
    try {
      const Json tokens{{"bos_token", ""}, {"eos_token", ""}};
      return parsed.render(tokens, variables).text.find(kMark) != std::string::npos;
    } catch (const Error&) {
      return false;
    }
  };
  if (prints_mark()) return false;
  wrap_contents_in_parts(variables["messages"]);
  return prints_mark();
}

void wrap_contents_in_parts(Json& messages) {
  for (Json& message : messages) {
    const auto content = message.find("content");
    if (content != message.end() && content->is_string())
      *content = Json::array({Json{{"type", "text"}, {"text", *content}}});
  }
}

}  // namespace kbit::text
