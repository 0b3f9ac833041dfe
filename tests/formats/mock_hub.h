// A mock of the Hugging Face hub, on a port of 127.0.0.1.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "base/files.h"

namespace kbit::test {

struct HubRequest {
  std::string method;
  std::string path;
  /// Names are in lower case.
  std::map<std::string, std::string> headers;
};

struct Reply {
  int status = 200;
  std::map<std::string, std::string> headers;
  std::string body;
  /// Sends only this much of the body, though it announces all.
  size_t cut_at = std::string::npos;
  /// Called again and again after that, with the connection open, until it returns false.
  std::function<bool()> hold;
  /// Sends nothing at all until the client hangs up.
  bool silent = false;
};

/// Serves one request on each connection, one connection at a time.
class MockServer {
 public:
  using Handler = std::function<Reply(const HubRequest&)>;

  explicit MockServer(Handler handler);
  ~MockServer();

  const std::string& url() const { return url_; }
  /// The requests since the last call.
  std::vector<HubRequest> take_requests();

 private:
  void serve();
  void answer(const Descriptor& connection);

  Handler handler_;
  Descriptor listener_;
  std::string url_;
  std::mutex mutex_;
  std::vector<HubRequest> requests_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

struct HubFile {
  std::string content;
  /// With 64 digits, the file is served from another host, as large ones are.
  std::string etag;
};

/// Speaks the hub's protocol for the model "org/model".
class MockHub {
 public:
  struct State {
    std::string commit;
    std::map<std::string, HubFile> files;
    /// A mirror redirects nowhere, lists no sizes and sends no error codes.
    bool mirror = false;
    /// Sees every reply of either host before it is sent, and may change it.
    std::function<void(const HubRequest&, Reply&)> tamper;
  };

  explicit MockHub(State state);
  void change(const std::function<void(State&)>& edit);

 private:
  Reply respond(const HubRequest& request, bool as_store);
  Reply hub_reply(const HubRequest& request) const;

  std::mutex mutex_;
  State state_;

 public:
  MockServer store;
  MockServer hub;
};

}  // namespace kbit::test
