#include "formats/hub/http_errors.h"

#include "base/error.h"
#include "base/strings.h"
#include "formats/hub/names.h"

namespace kbit::hub {
namespace {

// Returns the status, and the server's message unless that is a web page or contains the token.
std::string quote_server(const HttpResponse& response, const ClientConfig& config) {
  std::string words = response.header("x-error-message");
  if (words.empty()) words = trim(response.excerpt);
  const bool has_token = !config.token.empty() && words.find(config.token) != words.npos;
  if (words.empty() || words.starts_with('<') || has_token) {
    return fmt::format("HTTP {}", response.status);
  }
  return fmt::format("HTTP {}: {:.200}", response.status, words.substr(0, words.find('\n')));
}

}  // namespace

Error explain_http_error(const HttpResponse& response, const RepoFile& subject,
                         const ClientConfig& config) {
  const auto& [model, revision, file] = subject;
  const std::string hub = origin_of(config.endpoint);
  const std::string what = file.empty() ? model : fmt::format("{} of {}", file, model);
  const std::string code = response.header("x-error-code");
  const std::string said = quote_server(response, config);
  const long status = response.status;

  if (response.untrusted) {
    return error("cannot verify the certificate of {} to fetch {}: {}", hub, what, response.failure)
        .cure("install ca-certificates, or set SSL_CERT_FILE to your network's CA bundle");
  }
  if (status == 0) {
    return error("cannot reach {} to fetch {}: {}", hub, what, response.failure)
        .cure("check the network, HTTPS_PROXY and HF_ENDPOINT, or give a folder with the model");
  }
  if (response.is_success()) {
    return error("the download of {} keeps breaking off: {}", what, response.failure)
        .cure("check the network and try again, which continues where it stopped");
  }
  if (code == "GatedRepo") {
    return error("{} is gated, and {}", model,
                 config.token.empty()
                     ? "no token is set"
                     : fmt::format("the token in {} gives no access to it", config.token_source))
        .cure("ask for access at {}/{}, and set HF_TOKEN to a token of that account", hub, model);
  }
  if (code == "RevisionNotFound") {
    return error("{} has no revision '{}'", model, revision)
        .cure("give --revision a branch, tag or commit from {}/{}", hub, model);
  }
  if (status == 401 && !config.token.empty()) {
    return error("{} rejects the token in {} ({})", hub, config.token_source, said)
        .cure("replace it with one from {}/settings/tokens, or remove it for a public model", hub);
  }
  if (status == 429) {
    return error("{} is limiting the rate of requests, and withholds {} ({})", hub, what, said)
        .cure("try again later{}",
              config.token.empty() ? ", or set HF_TOKEN to raise the limit" : "");
  }
  if (status == 403) {
    return error("{} denies access to {} ({})", hub, what, said)
        .cure("check the name, and that HF_TOKEN and the network's policy allow this model");
  }
  // A mirror may not say which part of a name it does not know.
  if (status == 404 && code.empty() && file.empty() && revision != kDefaultRevision) {
    return error("{} has no model {} with a revision '{}'", hub, model, revision)
        .cure("check both names");
  }
  // Without a token, the hub does not reveal whether a private model exists.
  if (status == 401 || (status == 404 && (file.empty() || code == "RepoNotFound"))) {
    return error("{} is neither a folder nor a model on {}", model, hub)
        .cure("check the name; for a private model, set HF_TOKEN to a token that may read it");
  }
  return error("{} failed to deliver {} ({})", hub, what, said)
      .cure("try again later, and check HF_ENDPOINT if it is set");
}

}  // namespace kbit::hub
