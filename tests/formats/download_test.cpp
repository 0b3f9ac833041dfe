#include <atomic>
#include <csignal>
#include <future>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>

#include "formats/hub/backoff.h"
#include "formats/hub/client.h"
#include "hub_fixture.h"
#include "kbit/runtime.h"

namespace kbit::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Download : public HubTest {
 protected:
  /// The Range of each request that the store received.
  std::vector<std::string> take_ranges() {
    std::vector<std::string> ranges;
    for (HubRequest& request : mock.store.take_requests())
      ranges.push_back(request.headers["range"]);
    return ranges;
  }
  void leave_partial(const std::string& content) const {
    fs::create_directories(large_partial.parent_path());
    write_file(large_partial, content);
  }
  /// Returns the total size of the partial files, whoever owns them.
  std::uintmax_t partial_bytes() const {
    std::uintmax_t bytes = 0;
    for (const auto& entry : fs::directory_iterator(large_blob.parent_path())) {
      if (entry.path().extension() == ".incomplete") bytes += entry.file_size();
    }
    return bytes;
  }
  static bool large_arrives() { return fetch("large") == kLarge.content; }
};

TEST_F(Download, FillsTheCacheAsHuggingfaceHubDoes) {
  mock.change([](MockHub::State& state) { state.files["deep/small"] = kSmall; });
  const Repository repository = open();
  EXPECT_EQ(repository.commit(), kCommit);
  EXPECT_EQ(repository.require("large"), cached / "snapshots" / kCommit / "large");
  EXPECT_EQ(fs::read_symlink(repository.require("large")), "../../blobs/" + kLarge.etag);
  EXPECT_EQ(fs::read_symlink(repository.require("deep/small")), "../../../blobs/" + kSmall.etag);
  EXPECT_EQ(read_file(repository.require("deep/small")), kSmall.content);
  EXPECT_TRUE(read_file(large_blob) == kLarge.content);
  EXPECT_EQ(read_file(cached / "refs/main"), kCommit);
  EXPECT_FALSE(fs::exists(large_partial));
}

TEST_F(Download, WorksThroughAMirror) {
  mock.change([](MockHub::State& state) { state.mirror = true; });
  EXPECT_EQ(fetch("small"), kSmall.content);
  EXPECT_TRUE(large_arrives());
}

TEST_F(Download, TakesAnEmptyFile) {
  mock.change([](MockHub::State& state) {
    state.files["empty"] = {"", "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"};
  });
  EXPECT_EQ(fetch("empty"), "");
}

TEST_F(Download, ResumesAfterEachDisconnect) {
  tamper_with_large([](Reply& reply) { reply.cut_at = 400'000; });
  EXPECT_TRUE(large_arrives());
  EXPECT_THAT(take_ranges(), ElementsAre("", "bytes=400000-", "bytes=800000-"));
}

TEST_F(Download, FetchesAHugeFileInBoundedRanges) {
  hub::ClientConfig config = hub::ClientConfig::from_environment();
  config.max_whole_file_bytes = 500'000;
  config.range_bytes = 400'000;
  const auto arrives = [&] {
    fs::remove_all(cached);
    fs::create_directories(large_blob.parent_path());
    hub::PartialBlob partial(large_blob, {kLarge.etag, kLarge.content.size()}, "large");
    hub::Client(config).download({"org/model", kCommit, "large"}, partial);
    return partial.finish();
  };
  tamper_with_large([](Reply& reply) {
    if (reply.body.size() > 500'000) reply = {.status = 400};
  });
  EXPECT_TRUE(arrives());
  EXPECT_THAT(take_ranges(),
              ElementsAre("bytes=0-399999", "bytes=400000-799999", "bytes=800000-999999"));

  tamper_with_large([](Reply& reply) { reply.cut_at = 350'000; });
  EXPECT_TRUE(arrives());
  EXPECT_THAT(take_ranges(),
              ElementsAre("bytes=0-399999", "bytes=350000-749999", "bytes=700000-999999"));

  // A mirror may ignore the range.
  tamper_with_large([](Reply& reply) { reply = {.body = kLarge.content}; });
  EXPECT_TRUE(arrives());
  EXPECT_EQ(take_ranges().size(), 1);
}

TEST_F(Download, StartsAgainIfTheServerCannotResume) {
  const std::vector<Reply> replies = {
      {.body = kLarge.content},
      {.status = 416},
      {.status = 206, .headers = {{"Content-Range", "bytes 7-9/1000000"}}, .body = "aaa"}};
  for (const Reply& first : replies) {
    fs::remove_all(cached);
    leave_partial("aaaaa");
    tamper_with_large([&first](Reply& reply) {
      if (reply.status == 206) reply = first;
    });
    EXPECT_TRUE(large_arrives());
    EXPECT_EQ(take_ranges().size(), first.status == 200 ? 1 : 2);
  }
}

TEST_F(Download, DiscardsADamagedPartialFile) {
  leave_partial("aaXaa");
  EXPECT_TRUE(large_arrives());
  EXPECT_THAT(take_ranges(), ElementsAre("bytes=5-", ""));
}

TEST_F(Download, FinishesAWholePartialFileWithoutARequest) {
  leave_partial(kLarge.content);
  EXPECT_TRUE(large_arrives());
  EXPECT_THAT(take_ranges(), ElementsAre());
}

TEST_F(Download, NeverKeepsCorruptContent) {
  for (const bool longer : {false, true}) {
    tamper([longer](const HubRequest& request, Reply& reply) {
      if (request.method != "GET" || !reply.headers.contains("ETag")) return;
      longer ? reply.body.push_back('a') : void(reply.body[3] = '!');
    });
    EXPECT_THAT(error_of([] { fetch("large"); }), HasSubstr("checksum " + kLarge.etag));
    EXPECT_THAT(error_of([] { fetch("small"); }), HasSubstr("checksum " + kSmall.etag));
    EXPECT_FALSE(fs::exists(large_blob));
    EXPECT_TRUE(fs::is_empty(cached / "snapshots" / kCommit));
  }
  tamper({});
  EXPECT_TRUE(large_arrives());
}

TEST_F(Download, RetriesAfterARateLimitOnEveryKindOfRequest) {
  tamper([seen = std::map<std::string, int>()](const HubRequest& request, Reply& reply) mutable {
    if (seen[request.method + request.path]++ < 2) {
      reply = {.status = 429, .headers = {{"Retry-After", "0"}}, .body = "slow down"};
    }
  });
  EXPECT_TRUE(large_arrives());
}

TEST_F(Download, GivesUpOnALastingFailure) {
  answer_all_with({.status = 503, .headers = {{"Retry-After", "0"}}, .body = "maintenance"});
  EXPECT_THAT(error_of([] { open(); }), HasSubstr("HTTP 503: maintenance"));
  EXPECT_EQ(take_request_count(), 6);

  answer_all_with({.status = 429, .headers = {{"Retry-After", "86400"}}});
  EXPECT_THAT(error_of([] { open(); }), AllOf(HasSubstr("limiting"), HasSubstr("HF_TOKEN")));
  EXPECT_EQ(take_request_count(), 1);
}

TEST(Backoff, GrowsUnlessTheServerNamesADelay) {
  hub::Backoff backoff;
  EXPECT_EQ(backoff.next_delay({.status = 404}), std::nullopt);
  EXPECT_EQ(backoff.next_delay({.status = 200}), std::nullopt);
  const std::optional<double> first = backoff.next_delay({.status = 502});
  ASSERT_TRUE(first);
  EXPECT_GT(backoff.next_delay({.status = 502}), first);
  EXPECT_EQ(backoff.next_delay({.status = 503, .retry_seconds = 42}), 42);
  EXPECT_EQ(backoff.next_delay({.status = 429, .headers = {{"ratelimit", R"("api";r=0;t=55)"}}}),
            56);
}

TEST_F(Download, AnInterruptLeavesOnlyWhatCanBeResumed) {
  tamper_with_large([this](Reply& reply) {
    reply.cut_at = 300'000;
    reply.hold = [this] {
      if (partial_bytes() < 300'000) return true;
      request_interrupt();
      return false;
    };
  });
  EXPECT_THROW(fetch("large"), Interrupted);
  clear_interrupt();
  EXPECT_EQ(fs::file_size(large_partial), 300'000);
  EXPECT_FALSE(fs::exists(large_blob));
  EXPECT_TRUE(fs::is_empty(cached / "snapshots" / kCommit));

  tamper({});
  EXPECT_TRUE(large_arrives());
  EXPECT_THAT(take_ranges(), ElementsAre("", "bytes=300000-"));
}

TEST_F(Download, TwoFetchersShareOneDownload) {
  // The download is held open until both have found the file missing and asked about it.
  std::atomic<int> asked = 0;
  tamper([&asked](const HubRequest& request, Reply& reply) {
    if (request.method == "HEAD") ++asked;
    if (request.path == "/large" && reply.status == 200) {
      reply.cut_at = 500'000;
      reply.hold = [&asked] { return asked < 2; };
    }
  });
  auto other = std::async(std::launch::async, large_arrives);
  EXPECT_TRUE(large_arrives());
  EXPECT_TRUE(other.get());
  EXPECT_THAT(take_ranges(), ElementsAre("", "bytes=500000-"));
}

TEST_F(Download, WaitsForHuggingfaceHubsLockUntilInterrupted) {
  const fs::path lock = home / "hub/.locks/models--org--model" / (kLarge.etag + ".lock");
  fs::create_directories(lock.parent_path());
  const Descriptor held = Descriptor::open(lock, O_RDWR | O_CREAT);
  ASSERT_EQ(flock(held.get(), LOCK_EX), 0);

  auto fetcher = std::async(std::launch::async, large_arrives);
  // The revision is noted just before the lock is tried.
  while (fetcher.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    if (fs::exists(cached / "refs/main")) request_interrupt();
  }
  EXPECT_THROW(fetcher.get(), Interrupted);
  clear_interrupt();
  EXPECT_FALSE(fs::exists(large_partial));
}

TEST_F(Download, RefusesAFileThatTheDiskCannotHold) {
  tamper([](const HubRequest&, Reply& reply) {
    if (reply.status == 302) reply.headers["X-Linked-Size"] = "9000000000000000000";
  });
  EXPECT_THAT(error_of([] { fetch("large"); }),
              AllOf(HasSubstr("large needs"), HasSubstr("free"), HasSubstr("HF_HUB_CACHE")));
  EXPECT_THAT(take_ranges(), ElementsAre());
}

TEST_F(Download, ResumesAfterAWriteFailed) {
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit tight{.rlim_cur = 600'000, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const std::string message = error_of([] { fetch("large"); });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_THAT(message, AllOf(HasSubstr(large_blob.string()), HasSubstr("disk has room")));
  EXPECT_TRUE(large_arrives());
  EXPECT_THAT(take_ranges(), ElementsAre("", "bytes=600000-"));
}

TEST_F(Download, ReportsACacheThatCannotBeWritten) {
  write_file(home / "hub", "a file in the way, since permissions do not stop root");
  EXPECT_THAT(error_of([] { fetch("small"); }),
              AllOf(HasSubstr("cannot write"), HasSubstr("HF_HUB_CACHE")));
}

TEST_F(Download, SendsTheTokenToTheHubAlone) {
  write_file(home / "token", "hf_secret\n");
  set_log_level(LogLevel::debug);
  ::testing::internal::CaptureStderr();
  EXPECT_TRUE(large_arrives());
  EXPECT_EQ(fetch("small"), kSmall.content);
  const std::string log = ::testing::internal::GetCapturedStderr();
  set_log_level(LogLevel::info);

  EXPECT_THAT(log, AllOf(HasSubstr("HTTP 302"), ::testing::Not(HasSubstr("hf_secret"))));
  for (HubRequest& request : mock.hub.take_requests()) {
    EXPECT_EQ(request.headers["authorization"], "Bearer hf_secret") << request.path;
  }
  const std::vector<HubRequest> elsewhere = mock.store.take_requests();
  ASSERT_EQ(elsewhere.size(), 1);
  EXPECT_FALSE(elsewhere.front().headers.contains("authorization"));
}

TEST_F(Download, RefusesRedirectsThatLoopOrLeaveHttp) {
  write_file(home / "private", "{}");
  answer_all_with(
      {.status = 302, .headers = {{"Location", "file://" + (home / "private").string()}}});
  EXPECT_THAT(error_of([] { open(); }), HasSubstr("redirects to an address"));
  answer_all_with({.status = 302, .headers = {{"Location", "/again"}}});
  EXPECT_THAT(error_of([] { open(); }), HasSubstr("more than 20 times"));
}

TEST_F(Download, RejectsPathTraversal) {
  EXPECT_THAT(error_of([] { open("../../escape"); }), HasSubstr("cannot be a revision"));
  EXPECT_THAT(error_of([] { fetch("../escape"); }), HasSubstr("inside a model's folder"));
  mock.change([](MockHub::State& state) { state.files["small"].etag = "../../escape"; });
  EXPECT_THAT(error_of([] { fetch("small"); }), HasSubstr("valid etag"));
  mock.change([](MockHub::State& state) { state.commit = "../../escape"; });
  EXPECT_THAT(error_of([] { open(); }), HasSubstr("does not describe"));
  EXPECT_TRUE(fs::is_empty(home.path()));
}

}  // namespace
}  // namespace kbit::test
