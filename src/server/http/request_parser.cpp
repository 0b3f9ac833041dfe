#include "server/http/request_parser.h"

#include <utility>

#include <fmt/core.h>

#include "base/message.h"
#include "base/strings.h"

namespace kbit::server {

RequestParser::RequestParser(const HttpLimits& limits, std::shared_ptr<RequestMemory> memory,
                             std::atomic<std::uint64_t>& all_body_bytes)
    : limits_(limits) {
  parser_.header_limit(limits.header_bytes);
  parser_.body_limit(limits.body_bytes);
  parsed_.request.memory = std::make_shared<Reservation>(std::move(memory));
  parsed_.body_size = std::make_shared<BodySize>(all_body_bytes);
}

bool RequestParser::consume(std::string& input) {
  boost::system::error_code failure;
  const bool was_in_header = !has_headers();
  const size_t used = parser_.put(boost::asio::buffer(input), failure);
  input.erase(0, used);
  if (was_in_header) header_bytes_ += used;
  const bool needs_more = failure == http::error::need_more;
  if (failure == http::error::body_limit) {
    throw RejectedRequest(413, format_message("the body is larger than {} bytes (--max-body-size)",
                                              limits_.body_bytes));
  }
  // Beast's own limit starts afresh with each read, and leaves out the lines of a chunked body.
  if (failure == http::error::header_limit || header_bytes_ > limits_.header_bytes ||
      (needs_more && input.size() > limits_.header_bytes)) {
    throw RejectedRequest(
        431, fmt::format("the headers are larger than {} bytes", limits_.header_bytes));
  }
  BodySize& body = *parsed_.body_size;
  if (!was_in_header) {
    body.bytes += used;
    body.total += used;
  }
  if (body.bytes > limits_.small_body_bytes && body.total - body.bytes > limits_.other_body_bytes)
    throw RejectedRequest(429, "the server holds too many large requests; try again soon");
  reserve(used, was_in_header);
  if (needs_more) return false;
  if (failure) throw RejectedRequest(400, "the request is not valid HTTP: " + failure.message());
  if (has_headers() && parsed_.request.method.empty()) read_headers();
  return true;
}

void RequestParser::reserve(size_t bytes, bool are_headers) {
  constexpr Reservation::Purpose kPurpose{"its body", "shorten it"};
  // A short header is two entries of over 64 bytes each, and a chunked body doubles as it grows.
  constexpr std::uint64_t kHeaderFactor = 40;
  Reservation& memory = *parsed_.request.memory;
  try {
    memory.add((are_headers ? kHeaderFactor : 2) * bytes, kPurpose);
    if (are_headers && has_headers())
      memory.check_possible(2 * parser_.content_length().value_or(0), kPurpose);
  } catch (const OutOfRequestMemory& failure) {
    throw RejectedRequest(failure.is_temporary ? 429 : 413, failure.what());
  }
}

std::string_view RequestParser::path() const {
  const std::string_view target(parser_.get().target().data(), parser_.get().target().size());
  return target.substr(0, target.find('?'));
}

void RequestParser::read_headers() {
  const auto& message = parser_.get();
  HttpRequest& own = parsed_.request;
  own.method = is_head() ? "GET" : std::string(message.method_string());
  own.path = path();
  for (const auto& field : message)
    own.headers.emplace_back(ascii_lower(std::string(field.name_string())), field.value());
}

ParsedRequest RequestParser::take() {
  parsed_.request.body = std::move(parser_.get().body());
  return std::move(parsed_);
}

}  // namespace kbit::server
