#include "server/http/connection.h"

#include <algorithm>
#include <array>
#include <deque>
#include <string>
#include <utility>

#include <boost/beast/http/status.hpp>
#include <fmt/core.h>

#include "base/strings.h"
#include "server/http/request_parser.h"

namespace kbit::server {
namespace {

/// The buffered bytes that `kConnectionBytes` already covers.
constexpr std::uint64_t kPrepaidBufferBytes = 24 << 10;

/// The bytes that wait for a connection's socket. Short texts are joined, so that they leave in one
/// write, and long ones are never copied.
class WriteQueue {
 public:
  void push(std::string text) {
    constexpr size_t kJoinedBytes = 64 << 10;
    size_ += text.size();
    if (!texts_.empty() && texts_.back().size() + text.size() <= kJoinedBytes) {
      texts_.back() += text;
    } else if (!text.empty()) {
      texts_.push_back(std::move(text));
    }
  }

  /// The oldest text, or an empty one if there is none.
  std::string pop() {
    if (texts_.empty()) return {};
    std::string text = std::move(texts_.front());
    texts_.pop_front();
    size_ -= text.size();
    return text;
  }

  size_t size() const { return size_; }
  bool empty() const { return texts_.empty(); }

 private:
  std::deque<std::string> texts_;
  size_t size_ = 0;
};

/// A read is always pending, even while a request is answered, so that a disconnect is seen at
/// once.
class TcpConnection final : public Connection, public std::enable_shared_from_this<TcpConnection> {
 public:
  TcpConnection(ServerContext& server, tcp::socket socket, Reservation memory)
      : server_(server), memory_(std::move(memory)), socket_(std::move(socket)) {}

  void start() {
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
    await_request();
  }

  /// Whether the request of this number still waits for its response.
  bool awaits_response(std::uint64_t number) const {
    return stage_ == Stage::responding && number == request_number_;
  }
  void set_on_end(std::function<void()> callback) { on_end_ = std::move(callback); }
  void keep(std::shared_ptr<const Reservation> memory) { response_memory_ = std::move(memory); }

  void respond(HttpResponse response) {
    send(head(response, fmt::format("Content-Length: {}\r\n", response.body.size())));
    if (!is_head_) send(std::move(response.body));
    end_response();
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
    if (is_last) end_response();
  }

  void check_timeouts() override {
    constexpr double kLingerSeconds = 2;
    const double idle = clock_.seconds();
    if (stage_ == Stage::lingering) {
      if (idle > kLingerSeconds) close();
    } else if (is_between_requests()) {
      if (idle > server_.limits.idle_seconds || server_.draining) close();
    } else if (idle > server_.limits.idle_seconds) {
      if (!writing_.empty()) return close();
      if (stage_ == Stage::reading)
        reject(408, fmt::format("the request took more than {} s to arrive",
                                server_.limits.idle_seconds));
    }
  }

  void close() override {
    const auto self = shared_from_this();
    stage_ = Stage::closed;
    error_code ignored;
    socket_.close(ignored);
    notify_end();
    server_.connections.erase(self);
  }

 private:
  enum class Stage { reading, responding, flushing, lingering, closed };

  bool is_between_requests() const {
    return stage_ == Stage::reading && input_.empty() && !parser_->has_begun();
  }

  /// Reserves memory for the bytes buffered in both directions. Returns false if there is none.
  bool reserve_buffers() {
    const std::uint64_t output = 2 * (queued_.size() + writing_.size());
    const std::uint64_t prepaid = response_memory_ ? std::min(output, response_memory_->size()) : 0;
    const std::uint64_t waiting = input_.capacity() + output - prepaid;
    const std::uint64_t bytes = kConnectionBytes + waiting - std::min(waiting, kPrepaidBufferBytes);
    memory_.shrink_to(bytes);
    return memory_.try_cover(bytes);
  }

  void await_request() {
    stage_ = Stage::reading;
    clock_ = {};
    parser_.emplace(server_.limits, server_.memory, server_.body_bytes);
    added_headers_.clear();
    are_headers_checked_ = is_streaming_ = is_head_ = false;
    parse();
    read();
  }

  void read() {
    // Back-pressure: reading pauses if a client pipelines requests far ahead of its responses.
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
      try {
        if (!parser_->consume(input_)) return;
      } catch (const RejectedRequest& rejection) {
        return reject(rejection.status, rejection.what());
      }
      if (parser_->has_headers() && !std::exchange(are_headers_checked_, true) && !check_headers())
        return;
      if (parser_->is_done()) dispatch();
    }
  }

  /// Shows the headers to the handler. Returns whether to go on and read the body.
  bool check_headers() {
    const HttpRequest& request = parser_->request();
    is_head_ = parser_->is_head();
    is_http10_ = parser_->is_http10();
    keeps_alive_ = parser_->keeps_alive();
    if (auto response = server_.handler->on_headers(request, added_headers_)) {
      keeps_alive_ = keeps_alive_ && parser_->is_done();
      respond(std::move(*response));
      return false;
    }
    if (!parser_->is_done() && !is_http10_ &&
        ascii_lower(request.header("expect")) == "100-continue")
      send("HTTP/1.1 100 Continue\r\n\r\n");
    return stage_ == Stage::reading;
  }

  void dispatch();

  void reject(int status, const std::string& message) {
    keeps_alive_ = false;
    input_.clear();
    HttpResponse response = server_.handler->error_response(parser_->path(), status, message);
    parser_.reset();
    respond(std::move(response));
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
    // The write is deferred, so that texts queued together go out in one write.
    post_to(server_.io, [self = shared_from_this()] {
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

  void end_response() {
    if (stage_ == Stage::closed) return;
    stage_ = Stage::flushing;
    notify_end();
    if (writing_.empty() && queued_.empty()) finish_request();
  }

  void notify_end() {
    if (const std::function<void()> callback = std::exchange(on_end_, {})) callback();
  }

  void finish_request() {
    response_memory_.reset();
    if (keeps_alive_) return await_request();
    // Lingering close: closing with unread input would send a reset, and lose the response.
    stage_ = Stage::lingering;
    clock_ = {};
    input_.clear();
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);
    read();
  }

  ServerContext& server_;
  Reservation memory_;
  std::shared_ptr<const Reservation> response_memory_;
  tcp::socket socket_;
  Stage stage_ = Stage::reading;
  /// The time since the stage began, or since a write last made progress.
  Stopwatch clock_;

  std::array<char, 16384> buffer_{};
  std::string input_;
  bool is_reading_ = false;
  std::optional<RequestParser> parser_;

  std::uint64_t request_number_ = 0;
  Headers added_headers_;
  std::function<void()> on_end_;
  bool are_headers_checked_ = false;
  bool is_head_ = false;
  /// HTTP/1.0 has no chunked encoding.
  bool is_http10_ = false;
  bool keeps_alive_ = false;
  bool is_streaming_ = false;

  WriteQueue queued_;
  std::string writing_;
  size_t written_ = 0;
  bool is_flush_posted_ = false;
};

/// The Exchange of one request, which does nothing once its connection has closed or moved on.
class TcpExchange final : public Exchange {
 public:
  TcpExchange(ServerContext& server, std::weak_ptr<TcpConnection> connection, std::uint64_t number)
      : server_(server), connection_(std::move(connection)), number_(number) {}

  void respond(HttpResponse response) override {
    post([own = std::move(response)](TcpConnection* connection) mutable {
      if (connection != nullptr) connection->respond(std::move(own));
    });
  }

  void stream(std::string text, bool is_last) override {
    post([own = std::move(text), is_last](TcpConnection* connection) {
      if (connection != nullptr) connection->stream(own, is_last);
    });
  }

  void keep(std::shared_ptr<const Reservation> memory) override {
    post([own = std::move(memory)](TcpConnection* connection) {
      if (connection != nullptr) connection->keep(own);
    });
  }

  void on_end(std::function<void()> callback) override {
    post([own = std::move(callback)](TcpConnection* connection) {
      connection != nullptr ? connection->set_on_end(own) : own();
    });
  }

 private:
  /// `work` gets null if the exchange is over.
  void post(std::function<void(TcpConnection*)> work) const {
    post_to(server_.io, [weak = connection_, number = number_, own = std::move(work)] {
      const std::shared_ptr<TcpConnection> connection = weak.lock();
      own(connection && connection->awaits_response(number) ? connection.get() : nullptr);
    });
  }

  ServerContext& server_;
  std::weak_ptr<TcpConnection> connection_;
  std::uint64_t number_;
};

void TcpConnection::dispatch() {
  stage_ = Stage::responding;
  ParsedRequest parsed = parser_->take();
  parser_.reset();
  post_to(server_.workers,
          [handler = server_.handler, own = std::move(parsed), client = weak_from_this(),
           exchange = std::make_shared<TcpExchange>(server_, weak_from_this(), ++request_number_)] {
            if (!client.expired()) handler->handle(own.request, exchange);
          });
}

}  // namespace

void start_connection(ServerContext& server, tcp::socket socket, Reservation memory) {
  const auto connection =
      std::make_shared<TcpConnection>(server, std::move(socket), std::move(memory));
  server.connections.insert(connection);
  connection->start();
}

}  // namespace kbit::server
