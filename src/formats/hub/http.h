// One HTTP exchange at a time, over libcurl. Follows no redirect and retries nothing.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kbit::hub {

struct HttpResponse {
  bool is_success() const { return status / 100 == 2; }
  /// Returns a header, or an empty string. `name` must be in lower case.
  std::string header(const std::string& name) const;

  /// The HTTP status, or 0 if no reply came.
  long status = 0;
  std::map<std::string, std::string> headers;
  /// The start of the body, unless the status is a success.
  std::string excerpt;
  /// The absolute URL that a redirect points to.
  std::string location;
  /// The delay that Retry-After asks for.
  std::optional<double> retry_seconds;
  /// Why the exchange broke off, before the reply or within it. Empty if it did not.
  std::string failure;
  /// Whether the failure is that the server's certificate could not be verified.
  bool untrusted = false;
};

struct HttpRequest {
  std::string url;
  bool head = false;
  std::vector<std::string> headers;
  /// A URL-encoded form, which makes the request a POST.
  std::string form;
  /// The timeouts in seconds, with 0 for none: to connect, without data, and in total.
  double connect_seconds = 0;
  double stall_seconds = 0;
  double total_seconds = 0;
  /// Receives the body of a success, piece by piece. Returns false to break off, and may throw.
  std::function<bool(const HttpResponse&, std::string_view piece)> on_body;
};

/// Keeps connections open between requests. The first session initializes libcurl and TLS.
class HttpSession {
 public:
  HttpSession();

  /// Throws Interrupted, or what `on_body` threw. Any other failure is in the response.
  HttpResponse send(const HttpRequest& request);

 private:
  HttpResponse perform(const HttpRequest& request);

  std::unique_ptr<void, void (*)(void*)> curl_;
  /// The CA bundle to fall back on, while the faster CA folder is tried in its place.
  std::optional<std::string> deferred_bundle_;
};

/// Returns "scheme://host", with any non-default port. It is empty unless the URL is HTTP or HTTPS.
std::string origin_of(const std::string& url);
std::string percent_encode(std::string_view text, std::string_view keep = "");

}  // namespace kbit::hub
