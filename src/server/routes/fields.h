// JSON in and out, with errors in OpenAI's or Anthropic's shape.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "server/http/http.h"

namespace kbit::server {

enum class ErrorShape { openai, anthropic };

/// An Error with an HTTP status and OpenAI's `param` and `code`. A plain Error becomes a bare 400.
class ApiError : public Error {
 public:
  ApiError(const Error& failure, std::string parameter, int http_status = 400,
           std::string name = {})
      : Error(failure), param(std::move(parameter)), status(http_status), code(std::move(name)) {}
  explicit ApiError(const OutOfRequestMemory& failure)
      : ApiError(failure, "", failure.is_temporary ? 429 : 400,
                 failure.is_temporary ? "rate_limit_exceeded" : "insufficient_memory") {}

  Json to_body(ErrorShape shape) const;
  HttpResponse to_response(ErrorShape shape) const;

  std::string param;
  int status;
  std::string code;
};

HttpResponse json_response(const Json& json);
/// A bound on the memory of the value that `text` is parsed into.
std::uint64_t parsed_bytes(std::string_view text);
/// Parses a request's body, which must be an object within the limits on depth and keys. First
/// reserves `memory` for it, and for the copies that are made on the way to a prompt.
Json parse_body(std::string_view body, Reservation& memory);

/// Reads the members of one object of a request. A null counts as absent.
class Fields {
 public:
  /// `path` names the object in errors, such as "messages[2]". The object must outlive this.
  explicit Fields(const Json& object, std::string path = {});

  const std::string& path() const { return path_; }
  std::string path_of(std::string_view key) const;
  ApiError invalid(std::string_view key, std::string_view expected) const;

  /// These return null, or nothing, for an absent field.
  const Json* any(const char* key);
  const Json* object(const char* key);
  const Json* list(const char* key);
  std::optional<Fields> section(const char* key);
  /// A reader for each element of a list of objects.
  std::vector<Fields> sections(const char* key);
  std::optional<std::string> text(const char* key);
  std::string required_text(const char* key);
  std::optional<bool> flag(const char* key);
  std::optional<int> integer(const char* key, int least, int most = INT32_MAX);
  std::optional<float> number(const char* key, double least, double most);

  /// Accepts and ignores fields that cannot change the response.
  void accept(std::initializer_list<const char*> keys);
  /// Throws unless the field is absent, empty, or has the `neutral` value, given as JSON.
  void unsupported(const char* key, std::string_view neutral = "null", std::string_view cure = {});
  /// Throws if the object has a field that was never read.
  void finish() const;

  const Json& json() const { return *object_; }

 private:
  const Json* typed(const char* key, bool (Json::*has_type)() const noexcept,
                    std::string_view expected);

  const Json* object_;
  std::string path_;
  std::vector<std::string> known_;
};

}  // namespace kbit::server
