#include "formats/hub/http.h"

#include <cctype>
#include <cmath>
#include <exception>
#include <new>
#include <utility>

#include <curl/curl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/os/machine.h"
#include "base/strings.h"

namespace kbit::hub {
namespace {

// The state of libcurl's callbacks. No exception may pass through libcurl, so one is stored here.
struct Exchange {
  CURL* curl;
  const HttpRequest& request;
  HttpResponse response;
  std::exception_ptr thrown;
};

bool receive_header(Exchange& exchange, std::string_view line) {
  HttpResponse& response = exchange.response;
  if (line.starts_with("HTTP/")) {
    response.headers.clear();
    curl_easy_getinfo(exchange.curl, CURLINFO_RESPONSE_CODE, &response.status);
  } else if (const size_t colon = line.find(':'); colon != line.npos) {
    response.headers[ascii_lower(line.substr(0, colon))] = trim(line.substr(colon + 1));
  }
  constexpr size_t kMaxHeaders = 1000;
  return response.headers.size() <= kMaxHeaders;
}

bool receive_body(Exchange& exchange, std::string_view piece) {
  HttpResponse& response = exchange.response;
  if (response.is_success()) return exchange.request.on_body(response, piece);
  constexpr size_t kMaxExcerpt = 1 << 16;
  response.excerpt += piece;
  return response.excerpt.size() < kMaxExcerpt;
}

template <auto Receive>
size_t curl_receiver(char* data, size_t /*one*/, size_t size, void* context) {
  auto& exchange = *static_cast<Exchange*>(context);
  try {
    return Receive(exchange, {data, size}) ? size : 0;
  } catch (...) {
    exchange.thrown = std::current_exception();
    return 0;
  }
}

int abort_if_interrupted(void*, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return interrupt_requested() ? 1 : 0;
}

CURL* new_curl() {
  static const CURLcode status = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* curl = status == CURLE_OK ? curl_easy_init() : nullptr;
  if (curl == nullptr) throw error("cannot initialize libcurl: {}", curl_easy_strerror(status));
  return curl;
}

std::optional<std::string> chosen_bundle() {
  for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    if (auto bundle = environment(name)) return bundle;
  }
  // A wheel carries its libcurl to systems that keep their certificates elsewhere.
  const char* usual = curl_version_info(CURLVERSION_NOW)->cainfo;
  if (usual == nullptr || access(usual, R_OK) == 0) return std::nullopt;
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return std::nullopt;
}

long whole_milliseconds(double seconds) {
  return std::lround(std::ceil(seconds * 1000));
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found != headers.end() ? found->second : "";
}

HttpSession::HttpSession() : curl_(new_curl(), curl_easy_cleanup) {
  CURL* curl = curl_.get();
  curl_easy_setopt(curl, CURLOPT_USERAGENT, fmt::format("kbit/{}", version()).c_str());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 18);
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, &curl_receiver<receive_header>);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &curl_receiver<receive_body>);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, &abort_if_interrupted);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
  // Without this, a timeout would still wait for a name server that does not answer.
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
#endif

  const curl_version_info_data* built = curl_version_info(CURLVERSION_NOW);
  const std::optional<std::string> bundle = chosen_bundle();
  const std::optional<std::string> folder = environment("SSL_CERT_DIR");
  // libcurl verifies a proxy that speaks TLS against authorities that are set separately.
  if (folder) curl_easy_setopt(curl, CURLOPT_PROXY_CAPATH, folder->c_str());
  if (bundle) curl_easy_setopt(curl, CURLOPT_PROXY_CAINFO, bundle->c_str());
  if (folder) curl_easy_setopt(curl, CURLOPT_CAPATH, folder->c_str());
  if (bundle && (built->cainfo == nullptr || *bundle != built->cainfo)) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, bundle->c_str());
    if (!folder) curl_easy_setopt(curl, CURLOPT_CAPATH, nullptr);
  } else if (built->cainfo != nullptr && built->capath != nullptr) {
    // OpenSSL takes tens of milliseconds to parse the system's whole bundle, whereas from the
    // system's folder, which libcurl trusts as well, it reads the one certificate that it needs.
    deferred_bundle_ = built->cainfo;
    curl_easy_setopt(curl, CURLOPT_CAINFO, nullptr);
  }
}

HttpResponse HttpSession::send(const HttpRequest& request) {
  HttpResponse response = perform(request);
  if (!response.untrusted || !deferred_bundle_) return response;
  curl_easy_setopt(curl_.get(), CURLOPT_CAINFO, deferred_bundle_->c_str());
  deferred_bundle_.reset();
  return perform(request);
}

HttpResponse HttpSession::perform(const HttpRequest& request) {
  check_interrupt();
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  for (const std::string& header : request.headers) {
    curl_slist* list = curl_slist_append(headers.get(), header.c_str());
    if (list == nullptr) throw std::bad_alloc();
    if (!headers) headers.reset(list);
  }

  CURL* curl = curl_.get();
  Exchange exchange{.curl = curl, .request = request};
  std::string detail(CURL_ERROR_SIZE, '\0');
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, request.head ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);
  if (!request.form.empty()) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request.form.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, whole_milliseconds(request.connect_seconds));
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, whole_milliseconds(request.total_seconds));
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, std::lround(std::ceil(request.stall_seconds)));
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  if (exchange.thrown) std::rethrow_exception(exchange.thrown);
  if (code == CURLE_ABORTED_BY_CALLBACK) throw Interrupted();

  HttpResponse response = std::move(exchange.response);
  if (code != CURLE_OK) {
    response.failure = detail.front() != '\0' ? detail.c_str() : curl_easy_strerror(code);
    response.untrusted = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  }
  const char* location = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &location);
  if (location != nullptr) response.location = location;
  if (response.headers.contains("retry-after")) {
    curl_off_t seconds = 0;
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
    response.retry_seconds = static_cast<double>(seconds);
  }
  return response;
}

// libcurl's own parser is used, so that the host that is checked is the one that it connects to.
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (!parsed || curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_NO_DEFAULT_PORT);
    const std::unique_ptr<char, void (*)(void*)> owner(text, curl_free);
    return ascii_lower(text != nullptr ? text : "");
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return "";
  const std::string port = part(CURLUPART_PORT);
  return scheme + "://" + part(CURLUPART_HOST) + (port.empty() ? "" : ":" + port);
}

std::string percent_encode(std::string_view text, std::string_view keep) {
  constexpr std::string_view kMarks = "-._~";
  std::string encoded;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = (byte < 0x80 && std::isalnum(byte) != 0) || kMarks.find(c) != kMarks.npos ||
                       keep.find(c) != keep.npos;
    encoded += plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

}  // namespace kbit::hub
