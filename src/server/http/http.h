// HTTP/1.1 on one thread. Only this folder sees Boost, and this header does not include it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/request_memory.h"

namespace kbit::server {

using Headers = std::vector<std::pair<std::string, std::string>>;

struct HttpRequest {
  /// HEAD arrives as GET.
  std::string method;
  /// The target without its query string.
  std::string path;
  /// Names are in lower case.
  Headers headers;
  std::string body;
  /// Holds the headers and the body, and whatever the handler adds while it has the request.
  std::shared_ptr<Reservation> memory;

  /// The value of a header, or "" if the request has none.
  std::string_view header(std::string_view name) const;
};

struct HttpResponse {
  int status = 200;
  std::string content_type;
  std::string body;
  Headers headers;
};

/// Sends the response to one request. Any thread may use it, and no call blocks. Once the client
/// has disconnected, calls do nothing.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual void respond(HttpResponse response) = 0;
  /// Sends part of a stream of server-sent events, in place of `respond`.
  virtual void stream(std::string text, bool is_last) = 0;
  /// Keeps `memory` until the response has been sent. It covers a response of half its size; more
  /// is buffered for a slow client only while the server has memory.
  virtual void keep(std::shared_ptr<const Reservation> memory) = 0;
  /// `callback` runs on the server's thread once the exchange is over, however that came about.
  virtual void on_end(std::function<void()> callback) = 0;
};

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  /// Sees a request before its body is read, on the server's thread. It may answer at once, and add
  /// `headers` to whatever the answer will be.
  virtual std::optional<HttpResponse> on_headers(const HttpRequest& request, Headers& headers) = 0;
  /// Runs on one of a few other threads, and may take its time.
  virtual void handle(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) = 0;
  /// The response to a request that breaks the protocol or a limit. `path` is empty if it has not
  /// arrived.
  virtual HttpResponse error_response(std::string_view path, int status,
                                      const std::string& message) = 0;
  /// Called ten times a second. It may throw to end the server. Returns whether to drain.
  virtual bool tick() = 0;
};

struct HttpLimits {
  std::uint64_t body_bytes;
  double idle_seconds;
  double drain_seconds;
  std::uint32_t header_bytes = 32 << 10;
  /// The most bytes of a stream that are buffered for a slow client.
  size_t unsent_bytes = 16 << 20;
  /// While other requests' bodies take more than this, arriving or waiting, only small ones pass.
  std::uint64_t other_body_bytes = 256 << 20;
  std::uint64_t small_body_bytes = 64 << 10;
  size_t connections = 2048;
};

class HttpServer {
 public:
  /// Listens at once. Throws an Error if it cannot.
  HttpServer(const std::string& host, int port, const HttpLimits& limits);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  /// Every Exchange must be destroyed before the server.
  ~HttpServer();

  int port() const;
  bool is_loopback() const;
  /// Returns once it has drained, and no call of `handler` is running.
  /// Connections, requests and unsent responses stay within `memory`.
  void run(HttpHandler& handler, std::shared_ptr<RequestMemory> memory);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kbit::server
