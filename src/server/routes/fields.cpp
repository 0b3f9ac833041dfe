#include "server/routes/fields.h"

#include <algorithm>

#include "base/json_numbers.h"
#include "base/strings.h"

namespace kbit::server {
namespace {

/// Limits the keys of every object, since looking one up takes linear time.
void check_key_counts(const Json& value) {
  constexpr size_t kMaxKeys = 2048;
  if (value.is_object() && value.size() > kMaxKeys)
    throw error("the body has an object with more than {} keys", kMaxKeys);
  if (!value.is_structured()) return;
  for (const Json& member : value) check_key_counts(member);
}

std::string_view error_type(int status, ErrorShape shape) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 429) return "rate_limit_error";
  if (shape == ErrorShape::anthropic) {
    if (status == 404) return "not_found_error";
    if (status == 413) return "request_too_large";
    if (status >= 500) return status == 503 ? "overloaded_error" : "api_error";
  }
  return status >= 500 ? "server_error" : "invalid_request_error";
}

}  // namespace

Json ApiError::to_body(ErrorShape shape) const {
  Json details;
  details["message"] = what();
  details["type"] = error_type(status, shape);
  if (shape == ErrorShape::anthropic) return {{"type", "error"}, {"error", std::move(details)}};
  details["param"] = param.empty() ? Json() : Json(param);
  details["code"] = code.empty() ? Json() : Json(code);
  return {{"error", std::move(details)}};
}

HttpResponse ApiError::to_response(ErrorShape shape) const {
  HttpResponse response = json_response(to_body(shape));
  response.status = status;
  if (status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (status == 429) response.headers.emplace_back("Retry-After", "1");
  return response;
}

HttpResponse json_response(const Json& json) {
  return {200, "application/json", dump_json(json)};
}

std::uint64_t parsed_bytes(std::string_view text) {
  std::uint64_t bytes = text.size();
  bool is_in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (is_in_string) {
      if (c == '\\') ++i;
      is_in_string = c != '"';
    } else if (c == ',') {
      bytes += sizeof(Json);
    } else if (c == ':') {
      bytes += sizeof(std::string);
    } else if (std::string_view("\"{[.eE-").find(c) != std::string_view::npos) {
      // The value may have a heap allocation. A number has one if it keeps its spelling.
      bytes += 80;
      is_in_string = c == '"';
    }
  }
  return bytes;
}

Json parse_body(std::string_view body, Reservation& memory) {
  constexpr std::uint64_t kCopies = 8;
  memory.add(kCopies * parsed_bytes(body), {"its body", "shorten it"});
  Json json;
  try {
    json = parse_json_as_spelled(body, "the body");
  } catch (const Error& failure) {
    throw Error(failure.cause());
  }
  if (!json.is_object())
    throw error("the body is a JSON {}, where an object is expected", type_name_of(json));
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
    if (key != "logit_bias") check_key_counts(value);
  }
  return json;
}

Fields::Fields(const Json& object, std::string path) : object_(&object), path_(std::move(path)) {
  if (!object.is_object()) {
    throw ApiError(
        error("{} is a JSON {}, where an object is expected", path_, type_name_of(object)), path_);
  }
}

std::string Fields::path_of(std::string_view key) const {
  return path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key);
}

ApiError Fields::invalid(std::string_view key, std::string_view expected) const {
  constexpr size_t kMaxShown = 60;
  const auto found = object_->find(key);
  std::string value = found == object_->end() ? "missing" : dump_json(*found);
  if (value.size() > kMaxShown) value = value.substr(0, kMaxShown) + "...";
  return {error("{} is {}, where {} is expected", path_of(key), value, expected), path_of(key)};
}

const Json* Fields::any(const char* key) {
  known_.emplace_back(key);
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

const Json* Fields::typed(const char* key, bool (Json::*has_type)() const noexcept,
                          std::string_view expected) {
  const Json* value = any(key);
  if (value != nullptr && !(value->*has_type)()) throw invalid(key, expected);
  return value;
}

const Json* Fields::object(const char* key) {
  return typed(key, &Json::is_object, "an object");
}

const Json* Fields::list(const char* key) {
  return typed(key, &Json::is_array, "a list");
}

std::optional<Fields> Fields::section(const char* key) {
  const Json* value = object(key);
  return value != nullptr ? std::optional(Fields(*value, path_of(key))) : std::nullopt;
}

std::vector<Fields> Fields::sections(const char* key) {
  constexpr size_t kMaxSections = 16384;
  std::vector<Fields> all;
  const Json* values = list(key);
  if (values != nullptr && values->size() > kMaxSections) {
    throw ApiError(error("{} has {} entries", path_of(key), values->size())
                       .cure("send at most {}", kMaxSections),
                   path_of(key));
  }
  for (size_t i = 0; values != nullptr && i < values->size(); ++i)
    all.emplace_back((*values)[i], fmt::format("{}[{}]", path_of(key), i));
  return all;
}

std::optional<std::string> Fields::text(const char* key) {
  const Json* value = typed(key, &Json::is_string, "a string");
  return value != nullptr ? std::optional(value->get<std::string>()) : std::nullopt;
}

std::string Fields::required_text(const char* key) {
  if (auto value = text(key)) return std::move(*value);
  throw invalid(key, "a string");
}

std::optional<bool> Fields::flag(const char* key) {
  const Json* value = typed(key, &Json::is_boolean, "true or false");
  return value != nullptr ? std::optional(value->get<bool>()) : std::nullopt;
}

std::optional<int> Fields::integer(const char* key, int least, int most) {
  const Json* value = any(key);
  if (value == nullptr) return {};
  const auto number = static_cast<double>(number_of(*value).value_or(NAN));
  if (number >= least && number <= most && number == std::floor(number))
    return static_cast<int>(number);
  throw invalid(key, fmt::format("a whole number from {} to {}", least, most));
}

std::optional<float> Fields::number(const char* key, double least, double most) {
  const Json* value = any(key);
  if (value == nullptr) return {};
  const auto number = static_cast<double>(number_of(*value).value_or(NAN));
  if (number >= least && number <= most) return static_cast<float>(number);
  throw invalid(key, fmt::format("a number from {} to {}", least, most));
}

void Fields::accept(std::initializer_list<const char*> keys) {
  known_.insert(known_.end(), keys.begin(), keys.end());
}

void Fields::unsupported(const char* key, std::string_view neutral, std::string_view cure) {
  const Json* value = any(key);
  if (value == nullptr || value->empty() || comparable(*value) == parse_json(neutral, key)) return;
  const std::string usual =
      neutral == "null" ? "leave it out" : fmt::format("leave it out, or set it to {}", neutral);
  throw ApiError(error("{} is not supported", path_of(key)).cure("{}", cure.empty() ? usual : cure),
                 path_of(key), 400, "unsupported_parameter");
}

void Fields::finish() const {
  for (const auto& [key, value] : object_->get_ref<const Json::object_t&>()) {
    if (value.is_null() || std::ranges::count(known_, key) > 0) continue;
    const std::string shown = key.substr(0, 100);
    const std::optional<std::string> meant = nearest(shown, known_);
    throw ApiError(
        error("the field {} is unknown", path_of(shown))
            .cure("{}", meant ? fmt::format("did you mean {}?", *meant) : "leave it out"),
        path_of(shown), 400, "unknown_parameter");
  }
}

}  // namespace kbit::server
