#include "server/http/http.h"

#include <chrono>
#include <thread>
#include <utility>

#include <boost/asio/steady_timer.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "server/http/connection.h"

namespace kbit::server {

std::string_view HttpRequest::header(std::string_view name) const {
  for (const auto& [key, value] : headers) {
    if (key == name) return value;
  }
  return {};
}

struct HttpServer::State : ServerContext {
  void accept();
  void tick();

  tcp::acceptor acceptor{io};
  tcp::endpoint address;
  asio::steady_timer timer{io};
  bool is_accepting = false;
};

void HttpServer::State::accept() {
  if (is_accepting || draining || connections.size() >= limits.connections) return;
  // Idle connections may take only a quarter of the memory, which leaves the rest for requests.
  Reservation room(memory);
  if (connections.size() * kConnectionBytes > memory->capacity() / 4 ||
      !room.try_cover(kConnectionBytes)) {
    return;
  }
  is_accepting = true;
  acceptor.async_accept(
      [this, own = std::move(room)](error_code failure, tcp::socket socket) mutable {
        is_accepting = false;
        // The likely cause is a lack of file descriptors. The next tick tries again.
        if (failure) return;
        start_connection(*this, std::move(socket), std::move(own));
        accept();
      });
}

void HttpServer::State::tick() {
  if (handler->tick() && !draining) {
    draining.emplace();
    acceptor.close();
  }
  const bool is_overdue = draining && draining->seconds() > limits.drain_seconds;
  if (is_overdue && !connections.empty()) {
    log::warning("closing {} at the end of --shutdown-timeout",
                 counted(std::ssize(connections), "connection"));
  }
  for (const auto& connection : std::vector(connections.begin(), connections.end()))
    is_overdue ? connection->close() : connection->check_timeouts();
  if (draining && connections.empty()) return io.stop();
  accept();
  timer.expires_after(std::chrono::milliseconds(100));
  timer.async_wait([this](error_code) { tick(); });
}

HttpServer::HttpServer(const std::string& host, int port, const HttpLimits& limits)
    : state_(std::make_unique<State>()) {
  state_->limits = limits;
  error_code failure;
  const auto found = tcp::resolver(state_->io)
                         .resolve(host, std::to_string(port), tcp::resolver::passive, failure);
  if (failure) {
    throw error("cannot find the address of '{}': {}", host, failure.message())
        .cure("give --host an address of this machine, such as 127.0.0.1");
  }
  tcp::endpoint address = *found.begin();
  // Clients of "localhost" try both families, and those of 127.0.0.1 only one.
  for (const auto& entry : found) {
    if (entry.endpoint().address().is_v4() && !address.address().is_v4()) address = entry;
  }
  tcp::acceptor& acceptor = state_->acceptor;
  acceptor.open(address.protocol(), failure);
  if (!failure) acceptor.set_option(tcp::acceptor::reuse_address(true), failure);
  if (!failure) acceptor.bind(address, failure);
  if (!failure) acceptor.listen(tcp::acceptor::max_listen_connections, failure);
  if (failure) {
    throw error("cannot listen on {}, port {}: {}", host, port, failure.message())
        .cure("choose another --port or --host");
  }
  state_->address = acceptor.local_endpoint();
}

HttpServer::~HttpServer() = default;

int HttpServer::port() const {
  return state_->address.port();
}

bool HttpServer::is_loopback() const {
  return state_->address.address().is_loopback();
}

void HttpServer::run(HttpHandler& handler, std::shared_ptr<RequestMemory> memory) {
  constexpr int kWorkers = 4;
  State& state = *state_;
  state.handler = &handler;
  state.memory = std::move(memory);
  const auto keeps_waiting = asio::make_work_guard(state.workers);
  std::vector<std::jthread> threads;
  threads.reserve(kWorkers);
  // This stops the workers before they are joined, however the function ends.
  const std::shared_ptr<void> stopper(nullptr, [&](void*) { state.workers.stop(); });
  for (int i = 0; i < kWorkers; ++i) threads.emplace_back([&] { state.workers.run(); });
  state.tick();
  state.io.run();
}

}  // namespace kbit::server
