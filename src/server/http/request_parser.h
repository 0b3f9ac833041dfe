// Parses one HTTP request with Boost.Beast, within the server's size and memory limits.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "base/error.h"
#include "server/http/http.h"

namespace kbit::server {

namespace http = boost::beast::http;

/// A request that breaks the protocol or a limit.
struct RejectedRequest : Error {
  RejectedRequest(int code, const std::string& message) : Error(message), status(code) {}
  int status;
};

/// The size of one request's body, which counts towards the server's total while this lives.
struct BodySize {
  explicit BodySize(std::atomic<std::uint64_t>& all_bodies) : total(all_bodies) {}
  BodySize(const BodySize&) = delete;
  BodySize& operator=(const BodySize&) = delete;
  ~BodySize() { total -= bytes; }

  std::atomic<std::uint64_t>& total;
  std::uint64_t bytes = 0;
};

struct ParsedRequest {
  HttpRequest request;
  std::shared_ptr<BodySize> body_size;
};

class RequestParser {
 public:
  /// `all_body_bytes` is the server's total over all requests.
  RequestParser(const HttpLimits& limits, std::shared_ptr<RequestMemory> memory,
                std::atomic<std::uint64_t>& all_body_bytes);

  /// Removes and parses the start of `input`, and stops at the end of the headers. Returns false if
  /// it needs more input to go on. Throws RejectedRequest.
  bool consume(std::string& input);
  bool has_begun() const { return parser_.got_some(); }
  bool has_headers() const { return parser_.is_header_done(); }
  bool is_done() const { return parser_.is_done(); }
  /// The target without its query string, or "" until the request line has been parsed.
  std::string_view path() const;

  // These four need `has_headers()`. The request has no body until it is taken.
  const HttpRequest& request() const { return parsed_.request; }
  bool is_head() const { return parser_.get().method() == http::verb::head; }
  bool is_http10() const { return parser_.get().version() < 11; }
  bool keeps_alive() const { return parser_.keep_alive(); }

  ParsedRequest take();

 private:
  void reserve(size_t bytes, bool are_headers);
  void read_headers();

  const HttpLimits& limits_;
  http::request_parser<http::string_body> parser_;
  size_t header_bytes_ = 0;
  ParsedRequest parsed_;
};

}  // namespace kbit::server
