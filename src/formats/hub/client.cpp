#include "formats/hub/client.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "formats/hub/backoff.h"
#include "formats/hub/oauth.h"

namespace kbit::hub {
namespace {

constexpr double kConnectSeconds = 10;
constexpr double kBriefConnectSeconds = 1.5;
constexpr double kBriefSeconds = 3;
constexpr size_t kMaxDescriptionBytes = 32 << 20;

std::string unquoted_etag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

std::optional<ModelDescription> parse_description(const std::string& text) {
  const auto json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto sha = json.find("sha");
  if (sha == json.end() || !sha->is_string()) return std::nullopt;
  ModelDescription description{.commit = sha->get<std::string>()};
  if (!is_sha1(description.commit)) return std::nullopt;

  const auto siblings = json.find("siblings");
  if (siblings == json.end() || !siblings->is_array()) return description;
  Listing& listing = description.listing.emplace();
  for (const nlohmann::json& sibling : *siblings) {
    const auto name = sibling.find("rfilename");
    if (name == sibling.end() || !name->is_string()) return std::nullopt;
    std::optional<std::uint64_t>& known = listing[name->get<std::string>()];
    const auto size = sibling.find("size");
    if (size != sibling.end() && size->is_number_unsigned()) known = size->get<std::uint64_t>();
  }
  return description;
}

Error unexpected_reply(const std::string& origin, const std::string& subject,
                       std::string_view fault) {
  return error("the reply of {} about {} {}", origin, subject, fault)
      .cure("check HF_ENDPOINT, and whether the network wants a login first");
}

}  // namespace

Client::Client(ClientConfig config)
    : config_(std::move(config)), origin_(origin_of(config_.endpoint)) {
  if (origin_.empty()) {
    throw error("HF_ENDPOINT is not an HTTP or HTTPS address")
        .cure("set it to one such as https://huggingface.co, or unset it");
  }
}

HttpRequest Client::metadata_request(std::string url, RetryPolicy retry_policy) const {
  if (retry_policy == RetryPolicy::brief) {
    return {.url = std::move(url),
            .connect_seconds = kBriefConnectSeconds,
            .total_seconds = std::min(config_.metadata_seconds, kBriefSeconds)};
  }
  return {.url = std::move(url),
          .connect_seconds = kConnectSeconds,
          .total_seconds = config_.metadata_seconds};
}

std::string Client::file_url(const RepoFile& subject) const {
  return fmt::format("{}/{}/resolve/{}/{}", config_.endpoint, subject.model, subject.revision,
                     percent_encode(subject.file, "/"));
}

// Redirects are followed here, not by libcurl, so that one line decides which host gets the token.
HttpResponse Client::follow(HttpRequest request) {
  constexpr int kMaxRedirects = 20;
  if (!std::exchange(has_checked_login_, true))
    config_.token = refreshed_token(config_, session_, request.connect_seconds);
  request.headers.emplace_back("Accept-Encoding: identity");
  std::string linked_etag;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    const std::string origin = origin_of(request.url);
    if (origin.empty() || (origin_.starts_with("https:") && !origin.starts_with("https:"))) {
      throw error("{} redirects to an address that is not secure HTTP", origin_)
          .cure("check HF_ENDPOINT and the proxy");
    }
    HttpRequest hop = request;
    if (origin == origin_ && !config_.token.empty()) {
      hop.headers.push_back("Authorization: Bearer " + config_.token);
    }
    HttpResponse response = session_.send(hop);
    log::debug("{} {}: HTTP {}", request.head ? "HEAD" : "GET", origin, response.status);

    // The hub sends a file's etag in its redirect. The CDN that it points to has different etags.
    if (linked_etag.empty()) linked_etag = response.header("x-linked-etag");
    if (response.location.empty() || (request.head && response.headers.contains("x-linked-size"))) {
      if (!linked_etag.empty()) response.headers["etag"] = linked_etag;
      return response;
    }
    request.url = response.location;
  }
  throw error("{} redirects more than {} times", origin_, kMaxRedirects)
      .cure("check HF_ENDPOINT and the proxy");
}

ModelDescription Client::describe(const RepoFile& subject, RetryPolicy retry_policy) {
  HttpRequest request =
      metadata_request(fmt::format("{}/api/models/{}/revision/{}?blobs=true", config_.endpoint,
                                   subject.model, percent_encode(subject.revision)),
                       retry_policy);
  std::string body;
  request.on_body = [&](const HttpResponse&, std::string_view piece) {
    body += piece;
    if (body.size() > kMaxDescriptionBytes)
      throw unexpected_reply(origin_, subject.model, "is huge");
    return true;
  };

  Backoff backoff;
  HttpResponse response;
  do {
    body.clear();
    response = follow(request);
  } while (retry_policy == RetryPolicy::full && backoff.wait(response));
  if (!response.is_success() || !response.failure.empty()) {
    throw explain_http_error(response, subject, config_);
  }
  std::optional<ModelDescription> description = parse_description(body);
  if (!description || (is_sha1(subject.revision) && description->commit != subject.revision)) {
    throw unexpected_reply(origin_, subject.model, "does not describe the model");
  }
  return std::move(*description);
}

void Client::require_access(const RepoFile& subject) {
  HttpRequest request = metadata_request(file_url(subject), RetryPolicy::brief);
  request.head = true;
  const HttpResponse response = follow(request);
  if (!response.is_success() && response.location.empty() && response.status != 404)
    throw explain_http_error(response, subject, config_);
}

std::optional<Blob> Client::locate(const RepoFile& subject,
                                   std::optional<std::uint64_t> listed_size) {
  HttpRequest request = metadata_request(file_url(subject), RetryPolicy::full);
  request.head = true;
  Backoff backoff;
  HttpResponse response;
  do {
    response = follow(request);
  } while (backoff.wait(response));

  const std::string code = response.header("x-error-code");
  if (response.status == 404 && (code.empty() || code == "EntryNotFound")) return std::nullopt;
  if (!response.is_success() && response.location.empty()) {
    throw explain_http_error(response, subject, config_);
  }
  const std::string etag = unquoted_etag(response.header("etag"));
  std::optional<std::uint64_t> size = to_number<std::uint64_t>(response.header("x-linked-size"));
  if (!size && response.is_success())
    size = to_number<std::uint64_t>(response.header("content-length"));
  if (!size) size = listed_size;
  if (!is_plain_name(etag) || !size) {
    throw unexpected_reply(origin_, subject.file, "lacks a valid etag or size");
  }
  return Blob{etag, *size};
}

void Client::download(const RepoFile& subject, PartialBlob& partial) {
  Progress progress("Downloading " + subject.file, partial.full_size(), Progress::Unit::bytes,
                    partial.size());
  Backoff backoff;
  std::uint64_t furthest = partial.size();
  while (partial.size() < partial.full_size()) {
    // Each attempt starts at the hub, because the address that it redirects to expires.
    HttpRequest request{.url = file_url(subject),
                        .connect_seconds = kConnectSeconds,
                        .stall_seconds = config_.stall_seconds};
    const std::uint64_t offset = partial.size();
    std::uint64_t end = partial.full_size();
    if (end > config_.max_whole_file_bytes) {
      end = std::min(end, offset + config_.range_bytes);
      request.headers.push_back(fmt::format("Range: bytes={}-{}", offset, end - 1));
    } else if (offset > 0) {
      request.headers.push_back(fmt::format("Range: bytes={}-", offset));
    }

    bool started = false;
    request.on_body = [&](const HttpResponse& response, std::string_view piece) {
      if (!std::exchange(started, true) &&
          !response.header("content-range").starts_with(fmt::format("bytes {}-", offset))) {
        // The server ignored the range and sends everything, or it sends some other part.
        partial.restart();
        if (response.status == 206) return false;
      }
      partial.append(piece);
      progress.set(partial.size());
      return partial.size() <= partial.full_size();
    };
    HttpResponse response = follow(request);
    if (partial.size() >= partial.full_size()) return;

    if (response.status == 416 && offset > 0) {
      // The server cannot resume. This counts as a broken reply, so that it cannot go on for ever.
      partial.restart();
      response = {.status = 200, .failure = "the server cannot resume it"};
    }
    if (response.is_success() && response.failure.empty()) response.failure = "it ends too early";
    if (partial.size() > furthest) {
      furthest = partial.size();
      backoff.reset();
    }
    if (partial.size() < end && !backoff.wait(response))
      throw explain_http_error(response, subject, config_);
  }
}

}  // namespace kbit::hub
