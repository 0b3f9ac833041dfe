// The client for the Hugging Face hub's HTTP API. It does not touch the hub cache.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "formats/hub/http.h"
#include "formats/hub/http_errors.h"
#include "formats/hub/names.h"
#include "formats/hub/partial_blob.h"
#include "formats/hub/settings.h"

namespace kbit::hub {

struct ModelDescription {
  std::string commit;
  /// The commit's files. A mirror may omit them.
  std::optional<Listing> listing;
};

class Client {
 public:
  /// `brief` is one short attempt, for a caller that can do without the answer.
  enum class RetryPolicy { brief, full };

  explicit Client(ClientConfig config);

  ModelDescription describe(const RepoFile& subject, RetryPolicy retry_policy);
  /// Makes one short attempt at a file, and throws if the hub withholds it or does not answer.
  void require_access(const RepoFile& subject);
  /// Returns nothing if the commit has no such file. `listed_size` is used if the reply has no
  /// size.
  std::optional<Blob> locate(const RepoFile& subject, std::optional<std::uint64_t> listed_size);
  /// Appends what `partial` lacks. The caller verifies the result.
  void download(const RepoFile& subject, PartialBlob& partial);

 private:
  HttpRequest metadata_request(std::string url, RetryPolicy retry_policy) const;
  std::string file_url(const RepoFile& subject) const;
  HttpResponse follow(HttpRequest request);

  ClientConfig config_;
  std::string origin_;
  HttpSession session_;
  bool has_checked_login_ = false;
};

}  // namespace kbit::hub
