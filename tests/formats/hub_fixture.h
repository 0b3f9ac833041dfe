#pragma once

#include <list>
#include <optional>
#include <string>
#include <utility>

#include "formats/repository.h"
#include "mock_hub.h"
#include "support/support.h"

namespace kbit::test {

inline const std::string kCommit(40, 'a');
inline const std::string kNewCommit(40, 'b');
/// The etag is what `git hash-object` prints.
inline const HubFile kSmall{"hello world\n", "3b18e512dba79e4c8300dd08aeb37f8e728b8dad"};
/// The etag is the SHA-256 that FIPS 180-2 gives for a million times "a".
inline const HubFile kLarge{std::string(1'000'000, 'a'),
                            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"};

/// An empty cache, and a hub whose model has the files "small" and "large".
class HubTest : public ::testing::Test {
 protected:
  HubTest() {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE",
          "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
      set(name, std::nullopt);
    }
    set("HF_HOME", home.path().string());
    set("HF_ENDPOINT", mock.hub.url() + "/");
    set("no_proxy", "*");
  }
  ~HubTest() override {
    while (!variables_.empty()) variables_.pop_back();
  }

  void set(const char* name, const std::optional<std::string>& value) {
    variables_.emplace_back(name, value);
  }
  void tamper(std::function<void(const HubRequest&, Reply&)> action) {
    mock.change([&](MockHub::State& state) { state.tamper = std::move(action); });
  }
  /// Changes only the replies that carry the content of "large".
  void tamper_with_large(const std::function<void(Reply&)>& action) {
    tamper([action](const HubRequest& request, Reply& reply) {
      if (request.path == "/large") action(reply);
    });
  }
  void answer_all_with(const Reply& fixed) {
    tamper([fixed](const HubRequest&, Reply& reply) { reply = fixed; });
  }
  size_t take_request_count() {
    return mock.hub.take_requests().size() + mock.store.take_requests().size();
  }

  static Repository open(const std::string& revision = "") {
    return Repository::open("org/model", revision);
  }
  static std::string fetch(const std::string& file) { return read_file(open().require(file)); }

  TempFolder home;
  const fs::path cached = home / "hub/models--org--model";
  const fs::path large_blob = cached / "blobs" / kLarge.etag;
  const fs::path large_partial = large_blob.string() + ".incomplete";
  MockHub mock{{.commit = kCommit, .files = {{"small", kSmall}, {"large", kLarge}}}};

 private:
  std::list<ScopedVariable> variables_;
};

}  // namespace kbit::test
