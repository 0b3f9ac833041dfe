#include "server/http/http.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <set>
#include <thread>
#include <utility>

#define BOOST_ASIO_NO_DEPRECATED
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <fmt/core.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "server/http/outbox.h"

namespace kbit::server {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

std::string_view HttpRequest::header(std::string_view name) const {
  for (const auto& [key, value] : headers) {
    if (key == name) return value;
  }
  return {};
}

namespace {

/// A connection with its buffers, while little waits in them.
constexpr std::uint64_t kConnectionBytes = 48 << 10;
constexpr std::uint64_t kLittleBytes = 24 << 10;

/// A part of a total, for as long as it lives.
class ScopedByteCount {
 public:
  explicit ScopedByteCount(std::atomic<std::uint64_t>& total) : total_(total) {}
  ScopedByteCount(const ScopedByteCount&) = delete;
  ScopedByteCount& operator=(const ScopedByteCount&) = delete;
  ~ScopedByteCount() { total_ -= own_; }

  void add(std::uint64_t count) {
    own_ += count;
    total_ += count;
  }
  std::uint64_t own() const { return own_; }
  std::uint64_t others() const { return total_ - own_; }

 private:
  std::atomic<std::uint64_t>& total_;
  std::uint64_t own_ = 0;
};

}  // namespace

struct HttpServer::State {
  /// One type of handler keeps Asio's templates few.
  static void post(asio::io_context& context, std::function<void()> work) {
    asio::post(context, std::move(work));
  }
  void accept();
  void tick();

  HttpLimits limits;
  HttpHandler* handler = nullptr;
  std::shared_ptr<RequestMemory> memory;
  /// Of all requests that the handler has not finished with.
  std::atomic<std::uint64_t> body_bytes = 0;
  asio::io_context io{1};
  /// Runs the handler.
  asio::io_context workers;
  tcp::acceptor acceptor{io};
  tcp::endpoint address;
  asio::steady_timer timer{io};
  std::set<std::shared_ptr<Connection>> connections;
  bool is_accepting = false;
  std::optional<Stopwatch> draining;
};

/// A read is always under way, even while a request is answered: that is how it sees a client
/// leave.
class HttpServer::Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(State& server, tcp::socket socket, Reservation memory)
      : server_(server), memory_(std::move(memory)), socket_(std::move(socket)) {}

  void start() {
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
    await_request();
  }

  /// Whether the request of this number still waits for its answer.
  bool is_answering(std::uint64_t turn) const {
    return stage_ == Stage::answering && turn == turn_;
  }
  void set_on_end(std::function<void()> callback) { on_end_ = std::move(callback); }
  void keep(std::shared_ptr<const Reservation> memory) { answer_memory_ = std::move(memory); }

  void respond(HttpResponse response) {
    send(head(response, fmt::format("Content-Length: {}\r\n", response.body.size())));
    if (!is_head_) send(std::move(response.body));
    end_answer();
  }

  void stream(const std::string& text, bool is_last) {
    if (!std::exchange(is_streaming_, true)) {
      keeps_alive_ = keeps_alive_ && !is_http10_;
      send(head({.content_type = "text/event-stream; charset=utf-8",
                 .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}},
                is_http10_ ? "" : "Transfer-Encoding: chunked\r\n"));
    }
    if (queued_.size() > server_.limits.unsent_bytes) return close();
    if (!text.empty()) send(is_http10_ ? text : fmt::format("{:x}\r\n{}\r\n", text.size(), text));
    if (is_last && !is_http10_) send("0\r\n\r\n");
    if (is_last) end_answer();
  }

  void check_time() {
    constexpr double kLingerSeconds = 2;
    const double idle = clock_.seconds();
    if (stage_ == Stage::lingering) {
      if (idle > kLingerSeconds) close();
    } else if (is_between_requests()) {
      if (idle > server_.limits.idle_seconds || server_.draining) close();
    } else if (idle > server_.limits.idle_seconds) {
      if (!writing_.empty()) return close();
      if (stage_ == Stage::reading)
        refuse(408, fmt::format("the request took more than {} s to arrive",
                                server_.limits.idle_seconds));
    }
  }

  void close() {
    const auto self = shared_from_this();
    stage_ = Stage::closed;
    error_code ignored;
    socket_.close(ignored);
    notify_end();
    server_.connections.erase(self);
  }

 private:
  enum class Stage { reading, answering, flushing, lingering, closed };

  bool is_between_requests() const {
    return stage_ == Stage::reading && input_.empty() && !parser_->got_some();
  }

  /// Returns whether there is room for what waits in either direction.
  bool reserve_buffers() {
    const std::uint64_t output = 2 * (queued_.size() + writing_.size());
    const std::uint64_t prepaid = answer_memory_ ? std::min(output, answer_memory_->size()) : 0;
    const std::uint64_t waiting = input_.capacity() + output - prepaid;
    const std::uint64_t bytes = kConnectionBytes + waiting - std::min(waiting, kLittleBytes);
    memory_.shrink_to(bytes);
    return memory_.try_cover(bytes);
  }

  void await_request() {
    stage_ = Stage::reading;
    clock_ = {};
    parser_.emplace();
    parser_->header_limit(server_.limits.header_bytes);
    parser_->body_limit(server_.limits.body_bytes);
    header_bytes_ = 0;
    body_count_ = std::make_shared<ScopedByteCount>(server_.body_bytes);
    request_ = {.memory = std::make_shared<Reservation>(server_.memory)};
    added_headers_.clear();
    are_headers_checked_ = is_streaming_ = is_head_ = false;
    parse();
    read();
  }

  void read() {
    // A client that sends ahead of its answers has to wait.
    const bool is_ahead = stage_ != Stage::reading && input_.size() > server_.limits.header_bytes;
    if (is_reading_ || is_ahead || stage_ == Stage::closed) return;
    is_reading_ = true;
    socket_.async_read_some(asio::buffer(buffer_),
                            [self = shared_from_this()](error_code failure, size_t count) {
                              self->is_reading_ = false;
                              if (failure) return self->close();
                              if (self->is_between_requests()) self->clock_ = {};
                              if (self->stage_ != Stage::lingering)
                                self->input_.append(self->buffer_.data(), count);
                              if (!self->reserve_buffers()) return self->close();
                              self->parse();
                              self->read();
                            });
  }

  void parse() {
    while (stage_ == Stage::reading && !input_.empty()) {
      error_code failure;
      const bool was_in_header = !parser_->is_header_done();
      const size_t used = parser_->put(asio::buffer(input_), failure);
      input_.erase(0, used);
      if (was_in_header) header_bytes_ += used;
      const bool needs_more = failure == http::error::need_more;
      if (failure == http::error::body_limit) {
        return refuse(413, fmt::format("the body is larger than {} bytes (--max-body-size)",
                                       server_.limits.body_bytes));
      }
      // Beast's own limit starts afresh with each read, and leaves out the lines of a chunked body.
      if (failure == http::error::header_limit || header_bytes_ > server_.limits.header_bytes ||
          (needs_more && input_.size() > server_.limits.header_bytes)) {
        return refuse(
            431, fmt::format("the headers are larger than {} bytes", server_.limits.header_bytes));
      }
      if (!was_in_header) body_count_->add(used);
      if (body_count_->own() > server_.limits.small_body_bytes &&
          body_count_->others() > server_.limits.other_body_bytes) {
        return refuse(429, "the server holds too many large requests; try again soon");
      }
      if (!reserve_request(used, was_in_header) || needs_more) return;
      if (failure) return refuse(400, "the request is not valid HTTP: " + failure.message());
      if (parser_->is_header_done() && !std::exchange(are_headers_checked_, true) && !on_headers())
        return;
      if (parser_->is_done()) dispatch();
    }
  }

  /// Returns whether there was room for the bytes that have just been parsed.
  bool reserve_request(size_t bytes, bool are_headers) {
    constexpr Reservation::Purpose kPurpose{"its body", "shorten it"};
    // A short header is two entries of over 64 bytes each, and a chunked body doubles as it grows.
    constexpr std::uint64_t kHeaderFactor = 40;
    try {
      request_.memory->add((are_headers ? kHeaderFactor : 2) * bytes, kPurpose);
      if (are_headers && parser_->is_header_done())
        request_.memory->check_possible(2 * parser_->content_length().value_or(0), kPurpose);
      return true;
    } catch (const OutOfRequestMemory& failure) {
      refuse(failure.is_temporary ? 429 : 413, failure.what());
      return false;
    }
  }

  /// Returns whether the request goes on.
  bool on_headers() {
    const auto& message = parser_->get();
    const std::string_view target(message.target().data(), message.target().size());
    is_head_ = message.method() == http::verb::head;
    is_http10_ = message.version() < 11;
    keeps_alive_ = parser_->keep_alive();
    request_.method = is_head_ ? "GET" : std::string(message.method_string());
    request_.path = target.substr(0, target.find('?'));
    for (const auto& field : message)
      request_.headers.emplace_back(ascii_lower(std::string(field.name_string())), field.value());

    if (auto answer = server_.handler->on_headers(request_, added_headers_)) {
      keeps_alive_ = keeps_alive_ && parser_->is_done();
      respond(std::move(*answer));
      return false;
    }
    if (!parser_->is_done() && !is_http10_ &&
        ascii_lower(request_.header("expect")) == "100-continue")
      send("HTTP/1.1 100 Continue\r\n\r\n");
    return stage_ == Stage::reading;
  }

  void dispatch();

  void refuse(int status, const std::string& message) {
    keeps_alive_ = false;
    input_.clear();
    parser_.reset();
    body_count_.reset();
    request_ = {};
    respond(server_.handler->error_response(status, message));
  }

  std::string head(const HttpResponse& response, std::string_view framing) {
    keeps_alive_ = keeps_alive_ && !server_.draining;
    const auto reason = http::obsolete_reason(http::int_to_status(response.status));
    std::string text =
        fmt::format("HTTP/1.1 {} {}\r\n{}Connection: {}\r\n", response.status, std::string(reason),
                    framing, keeps_alive_ ? "keep-alive" : "close");
    if (!response.content_type.empty()) text += "Content-Type: " + response.content_type + "\r\n";
    for (const Headers* headers : {&response.headers, &std::as_const(added_headers_)}) {
      for (const auto& [name, value] : *headers) text += name + ": " + value + "\r\n";
    }
    return text + "\r\n";
  }

  void send(std::string text) {
    if (stage_ == Stage::closed) return;
    queued_.push(std::move(text));
    if (!reserve_buffers()) return close();
    if (!writing_.empty() || queued_.empty() || std::exchange(is_flush_posted_, true)) return;
    // Later, so that what arrives together leaves together.
    State::post(server_.io, [self = shared_from_this()] {
      self->is_flush_posted_ = false;
      self->write();
    });
  }

  void write() {
    if (stage_ == Stage::closed) return;
    clock_ = {};
    if (written_ == writing_.size()) {
      // Assigning a short string would keep the long one's memory.
      queued_.pop().swap(writing_);
      written_ = 0;
      if (!reserve_buffers()) return close();
    }
    if (writing_.empty()) {
      if (stage_ == Stage::flushing) finish_request();
      return;
    }
    socket_.async_write_some(asio::buffer(writing_) + written_,
                             [self = shared_from_this()](error_code failure, size_t count) {
                               if (failure) return self->close();
                               self->written_ += count;
                               self->write();
                             });
  }

  void end_answer() {
    if (stage_ == Stage::closed) return;
    stage_ = Stage::flushing;
    notify_end();
    if (writing_.empty() && queued_.empty()) finish_request();
  }

  void notify_end() {
    if (const std::function<void()> callback = std::exchange(on_end_, {})) callback();
  }

  void finish_request() {
    answer_memory_.reset();
    if (keeps_alive_) return await_request();
    // Closing with input unread would reset the connection, and the client might lose the answer.
    stage_ = Stage::lingering;
    clock_ = {};
    input_.clear();
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);
    read();
  }

  State& server_;
  Reservation memory_;
  std::shared_ptr<const Reservation> answer_memory_;
  tcp::socket socket_;
  Stage stage_ = Stage::reading;
  /// Since the stage began, or a write last made progress.
  Stopwatch clock_;

  std::array<char, 16384> buffer_{};
  std::string input_;
  bool is_reading_ = false;
  std::optional<http::request_parser<http::string_body>> parser_;
  size_t header_bytes_ = 0;
  std::shared_ptr<ScopedByteCount> body_count_;

  std::uint64_t turn_ = 0;
  HttpRequest request_;
  Headers added_headers_;
  std::function<void()> on_end_;
  bool are_headers_checked_ = false;
  bool is_head_ = false;
  /// HTTP/1.0, which has no chunks.
  bool is_http10_ = false;
  bool keeps_alive_ = false;
  bool is_streaming_ = false;

  Outbox queued_;
  std::string writing_;
  size_t written_ = 0;
  bool is_flush_posted_ = false;
};

class HttpServer::Turn final : public Exchange {
 public:
  Turn(State& server, std::weak_ptr<Connection> connection, std::uint64_t number)
      : server_(server), connection_(std::move(connection)), number_(number) {}

  void respond(HttpResponse response) override {
    post([own = std::move(response)](Connection* connection) mutable {
      if (connection != nullptr) connection->respond(std::move(own));
    });
  }

  void stream(std::string text, bool is_last) override {
    post([own = std::move(text), is_last](Connection* connection) {
      if (connection != nullptr) connection->stream(own, is_last);
    });
  }

  void keep(std::shared_ptr<const Reservation> memory) override {
    post([own = std::move(memory)](Connection* connection) {
      if (connection != nullptr) connection->keep(own);
    });
  }

  void on_end(std::function<void()> callback) override {
    post([own = std::move(callback)](Connection* connection) {
      connection != nullptr ? connection->set_on_end(own) : own();
    });
  }

 private:
  /// `work` gets null if the exchange is over.
  void post(std::function<void(Connection*)> work) const {
    State::post(server_.io, [weak = connection_, number = number_, own = std::move(work)] {
      const std::shared_ptr<Connection> connection = weak.lock();
      own(connection && connection->is_answering(number) ? connection.get() : nullptr);
    });
  }

  State& server_;
  std::weak_ptr<Connection> connection_;
  std::uint64_t number_;
};

void HttpServer::Connection::dispatch() {
  stage_ = Stage::answering;
  request_.body = std::move(parser_->get().body());
  parser_.reset();
  State::post(server_.workers, [handler = server_.handler, request = std::move(request_),
                                client = weak_from_this(), body_count = std::move(body_count_),
                                turn = std::make_shared<Turn>(server_, weak_from_this(), ++turn_)] {
    if (!client.expired()) handler->handle(request, turn);
  });
}

void HttpServer::State::accept() {
  if (is_accepting || draining || connections.size() >= limits.connections) return;
  // Connections that do nothing must leave memory for those that do.
  Reservation room(memory);
  if (connections.size() * kConnectionBytes > memory->capacity() / 4 ||
      !room.try_cover(kConnectionBytes)) {
    return;
  }
  is_accepting = true;
  acceptor.async_accept([this, own = std::move(room)](error_code failure,
                                                      tcp::socket socket) mutable {
    is_accepting = false;
    // Out of descriptors, most likely. The next tick tries again.
    if (failure) return;
    const auto connection = std::make_shared<Connection>(*this, std::move(socket), std::move(own));
    connections.insert(connection);
    connection->start();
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
    is_overdue ? connection->close() : connection->check_time();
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
  // Before the threads are joined, however this ends.
  const std::shared_ptr<void> stopper(nullptr, [&](void*) { state.workers.stop(); });
  for (int i = 0; i < kWorkers; ++i) threads.emplace_back([&] { state.workers.run(); });
  state.tick();
  state.io.run();
}

}  // namespace kbit::server
