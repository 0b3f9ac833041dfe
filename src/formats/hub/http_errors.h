#pragma once

#include <string>

#include "formats/hub/http.h"
#include "formats/hub/settings.h"
#include "kbit/error.h"

namespace kbit::hub {

/// The model, revision and file that a request is about.
struct RepoFile {
  std::string model;
  std::string revision;
  /// Empty for the model as a whole.
  std::string file;
};

/// Turns a failed request into an Error, which contains neither the token nor a signed URL.
Error explain_http_error(const HttpResponse& response, const RepoFile& subject,
                         const ClientConfig& config);

}  // namespace kbit::hub
