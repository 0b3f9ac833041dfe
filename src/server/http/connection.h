// One client's socket: it reads requests, passes them to the handler, and writes the responses.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>

#include "base/clock.h"
#include "server/http/http.h"

namespace kbit::server {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

/// The memory of a connection whose buffers are nearly empty.
inline constexpr std::uint64_t kConnectionBytes = 48 << 10;

class Connection {
 public:
  virtual ~Connection() = default;
  virtual void check_timeouts() = 0;
  virtual void close() = 0;
};

/// What all connections of a server have in common.
struct ServerContext {
  HttpLimits limits;
  HttpHandler* handler = nullptr;
  std::shared_ptr<RequestMemory> memory;
  /// The body bytes of all requests that the handler has not finished with.
  std::atomic<std::uint64_t> body_bytes = 0;
  /// `io` runs all socket work on one thread, and `workers` runs the handler.
  asio::io_context io{1};
  asio::io_context workers;
  std::set<std::shared_ptr<Connection>> connections;
  /// The time since a graceful shutdown began.
  std::optional<Stopwatch> draining;
};

/// Posts with one handler type, which keeps Asio's template instantiations few.
inline void post_to(asio::io_context& context, std::function<void()> work) {
  asio::post(context, std::move(work));
}

/// Serves `socket` as one of `server.connections`, until it is closed.
void start_connection(ServerContext& server, tcp::socket socket, Reservation memory);

}  // namespace kbit::server
