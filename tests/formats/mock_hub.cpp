#include "mock_hub.h"

#include <array>
#include <sstream>
#include <utility>

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/strings.h"

namespace kbit::test {
namespace {

HubRequest parse_request(const std::string& text) {
  HubRequest request;
  std::istringstream lines(text);
  std::string line;
  lines >> request.method >> request.path;
  std::getline(lines, line);
  while (std::getline(lines, line) && line != "\r") {
    const size_t colon = line.find(':');
    request.headers[ascii_lower(line.substr(0, colon))] = trim(line.substr(colon + 1));
  }
  return request;
}

Reply content_reply(const HubRequest& request, const std::string& content,
                    const std::string& etag) {
  Reply reply{.headers = {{"ETag", '"' + etag + '"'}}, .body = content};
  if (const auto range = request.headers.find("range"); range != request.headers.end()) {
    const size_t first = std::stoul(range->second.substr(sizeof("bytes=") - 1));
    const size_t last = to_number<size_t>(range->second.substr(range->second.find('-') + 1))
                            .value_or(content.size() - 1);
    reply.status = 206;
    reply.body = content.substr(first, last + 1 - first);
    reply.headers["Content-Range"] = fmt::format("bytes {}-{}/{}", first, last, content.size());
  }
  return reply;
}

}  // namespace

MockServer::MockServer(Handler handler)
    : handler_(std::move(handler)), listener_(socket(AF_INET, SOCK_STREAM, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  KBIT_CHECK(bind(listener_.get(), generic, size) == 0 && listen(listener_.get(), 16) == 0 &&
             getsockname(listener_.get(), generic, &size) == 0);
  url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
  thread_ = std::thread([this] { serve(); });
}

MockServer::~MockServer() {
  stopping_ = true;
  shutdown(listener_.get(), SHUT_RDWR);
  thread_.join();
}

std::vector<HubRequest> MockServer::take_requests() {
  const std::lock_guard lock(mutex_);
  return std::exchange(requests_, {});
}

void MockServer::serve() {
  while (!stopping_) {
    const Descriptor connection(accept(listener_.get(), nullptr, nullptr));
    if (connection.get() >= 0) answer(connection);
  }
}

void MockServer::answer(const Descriptor& connection) {
  std::string text;
  std::array<char, 4096> buffer{};
  while (!text.ends_with("\r\n\r\n")) {
    const ssize_t count = recv(connection.get(), buffer.data(), buffer.size(), 0);
    if (count <= 0) return;
    text.append(buffer.data(), count);
  }
  const HubRequest request = parse_request(text);
  {
    const std::lock_guard lock(mutex_);
    requests_.push_back(request);
  }
  Reply reply = handler_(request);
  if (reply.silent) {
    recv(connection.get(), buffer.data(), buffer.size(), 0);
    return;
  }
  if (reply.status == 0) return;
  reply.headers.try_emplace("Content-Length", std::to_string(reply.body.size()));
  std::string output = fmt::format("HTTP/1.1 {} Mock\r\nConnection: close\r\n", reply.status);
  for (const auto& [name, value] : reply.headers) output += name + ": " + value + "\r\n";
  output += "\r\n";
  if (request.method != "HEAD") output += reply.body.substr(0, reply.cut_at);
  send(connection.get(), output.data(), output.size(), MSG_NOSIGNAL);
  while (reply.hold && !stopping_ && reply.hold()) std::this_thread::yield();
}

MockHub::MockHub(State state)
    : state_(std::move(state)),
      store([this](const HubRequest& request) { return respond(request, true); }),
      hub([this](const HubRequest& request) { return respond(request, false); }) {}

void MockHub::change(const std::function<void(State&)>& edit) {
  const std::lock_guard lock(mutex_);
  edit(state_);
}

Reply MockHub::respond(const HubRequest& request, bool as_store) {
  const std::lock_guard lock(mutex_);
  Reply reply =
      as_store ? content_reply(request, state_.files.at(request.path.substr(1)).content, "other")
               : hub_reply(request);
  if (state_.mirror) reply.headers.erase("X-Error-Code");
  if (state_.tamper) state_.tamper(request, reply);
  return reply;
}

Reply MockHub::hub_reply(const HubRequest& request) const {
  const auto after = [&](const std::string& prefix) {
    return request.path.starts_with(prefix) ? request.path.substr(prefix.size()) : "";
  };
  const auto not_found = [](const char* code) {
    return Reply{.status = 404, .headers = {{"X-Error-Code", code}}};
  };

  if (const std::string query = after("/api/models/org/model/revision/"); !query.empty()) {
    const std::string revision = query.substr(0, query.find('?'));
    if (revision != "main" && revision != "refs%2Fpr%2F1" && revision != state_.commit) {
      return not_found("RevisionNotFound");
    }
    const bool sizes = query.ends_with("?blobs=true") && !state_.mirror;
    std::string siblings;
    for (const auto& [name, file] : state_.files) {
      siblings += fmt::format(R"({}{{"rfilename": "{}"{}}})", siblings.empty() ? "" : ",", name,
                              sizes ? fmt::format(R"(, "size": {})", file.content.size()) : "");
    }
    return {.body = fmt::format(R"({{"sha": "{}", "siblings": [{}]}})", state_.commit, siblings)};
  }
  if (const std::string name = after("/api/resolve-cache/"); !name.empty()) {
    return content_reply(request, state_.files.at(name).content, state_.files.at(name).etag);
  }
  if (const std::string name = after("/org/model/resolve/" + state_.commit + "/"); !name.empty()) {
    if (!state_.files.contains(name)) return not_found("EntryNotFound");
    const auto& [content, etag] = state_.files.at(name);
    if (state_.mirror) return content_reply(request, content, etag);
    Reply reply{.status = 307,
                .headers = {{"Location", "/api/resolve-cache/" + name},
                            {"X-Linked-Etag", '"' + etag + '"'}},
                .body = "Redirecting"};
    if (etag.size() == 64) {
      reply.status = 302;
      reply.headers["Location"] = store.url() + "/" + name;
      reply.headers["X-Linked-Size"] = std::to_string(content.size());
    }
    return reply;
  }
  return request.headers.contains("authorization") ? not_found("RepoNotFound")
                                                   : Reply{.status = 401};
}

}  // namespace kbit::test
