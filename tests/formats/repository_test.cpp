#include "formats/repository.h"

#include "formats/file_checks.h"
#include "formats/hub/settings.h"
#include "hub_fixture.h"

namespace kbit::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

class HubRepository : public HubTest {
 protected:
  /// What `hf_hub_download` leaves after fetching "small": no listing, and no marks of absence.
  void fill_as_huggingface_hub() const {
    for (const char* folder : {"blobs", "refs"}) fs::create_directories(cached / folder);
    fs::create_directories(snapshot);
    write_file(cached / "refs/main", kCommit);
    write_file(cached / "blobs" / kSmall.etag, kSmall.content);
    fs::create_symlink("../../blobs/" + kSmall.etag, snapshot / "small");
  }
  static void use_as_a_loader_does(const std::string& revision = "") {
    const Repository repository = open(revision);
    EXPECT_EQ(read_file(repository.require("small")), kSmall.content);
    EXPECT_EQ(repository.find("optional"), std::nullopt);
    EXPECT_EQ(repository.find("another"), std::nullopt);
  }

  const fs::path snapshot = cached / "snapshots" / kCommit;
};

TEST_F(HubRepository, AWarmCacheCostsOneRequestOrNone) {
  fetch("small");
  take_request_count();
  use_as_a_loader_does();
  EXPECT_EQ(take_request_count(), 1);
  use_as_a_loader_does(kCommit);
  EXPECT_EQ(take_request_count(), 0);
  set("TRANSFORMERS_OFFLINE", "Yes");
  use_as_a_loader_does();
  EXPECT_EQ(take_request_count(), 0);
}

TEST_F(HubRepository, UsesACacheThatHuggingfaceHubFilled) {
  fill_as_huggingface_hub();
  set("HF_HUB_OFFLINE", "1");
  use_as_a_loader_does();
  EXPECT_THAT(error_of([] { fetch("large"); }),
              AllOf(HasSubstr("large is not in the cached copy"), HasSubstr("HF_HUB_OFFLINE")));
  EXPECT_EQ(take_request_count(), 0);

  set("HF_HUB_OFFLINE", "0");
  use_as_a_loader_does(kCommit);
  use_as_a_loader_does(kCommit);
  EXPECT_EQ(take_request_count(), 1);
}

TEST_F(HubRepository, WithoutAListingAbsenceIsAskedOnceAndMarked) {
  tamper([](const HubRequest& request, Reply& reply) {
    if (request.path.starts_with("/api/models")) reply.body = R"({"sha": ")" + kCommit + "\"}";
  });
  use_as_a_loader_does();
  EXPECT_TRUE(fs::exists(cached / ".no_exist" / kCommit / "optional"));
  take_request_count();
  use_as_a_loader_does(kCommit);
  EXPECT_EQ(take_request_count(), 0);
}

TEST_F(HubRepository, FallsBackToTheCacheAfterOneAttempt) {
  fill_as_huggingface_hub();
  const std::vector<Reply> failures = {
      {.status = 0}, {.status = 503}, {.status = 401}, {.body = "<html>Log in"}, {.silent = true}};
  for (const Reply& failure : failures) {
    if (failure.silent) set("HF_HUB_ETAG_TIMEOUT", "0.1");
    answer_all_with(failure);
    ::testing::internal::CaptureStderr();
    use_as_a_loader_does();
    EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("using the cached copy"));
    EXPECT_LE(take_request_count(), 1);
  }
}

TEST_F(HubRepository, AFileNotYetFetchedIsNotMistakenForAnAbsentOne) {
  fetch("small");
  answer_all_with({.status = 0});
  EXPECT_THAT(error_of([] { open().find("large"); }),
              AllOf(HasSubstr("large is not in the cached copy"), HasSubstr("cannot reach")));
  set("HF_HUB_OFFLINE", "1");
  EXPECT_THAT(error_of([] { open().find("large"); }), HasSubstr("HF_HUB_OFFLINE is set"));
}

TEST_F(HubRepository, HeedsTheTracesOfHuggingfaceHubsUnfinishedDownloads) {
  fill_as_huggingface_hub();
  set("HF_HUB_OFFLINE", "1");
  write_file(large_partial, "aaa");
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(open().find("large"), std::nullopt);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("left unfinished"));

  fs::create_directories(cached / "trees");
  write_file(cached / "trees" / (kCommit + ".json"),
             R"({"format_version": 1, "files": {"large": {"size": 1000000, "blob_id": "0"}}})");
  EXPECT_THAT(error_of([] { open().find("large"); }), HasSubstr("not in the cached copy"));
}

TEST_F(HubRepository, FollowsABranchAndReusesUnchangedFiles) {
  fetch("small");
  fetch("large");
  mock.store.take_requests();
  mock.change([](MockHub::State& state) { state.commit = kNewCommit; });
  EXPECT_EQ(open().require("large"), cached / "snapshots" / kNewCommit / "large");
  EXPECT_EQ(read_file(cached / "refs/main"), kNewCommit);
  EXPECT_TRUE(mock.store.take_requests().empty());

  set("HF_HUB_OFFLINE", "1");
  EXPECT_THAT(error_of([] { fetch("small"); }), HasSubstr("--revision " + kCommit));
}

TEST_F(HubRepository, TakesARevisionWithSlashes) {
  open("refs/pr/1").require("small");
  EXPECT_EQ(read_file(cached / "refs/refs/pr/1"), kCommit);
}

TEST_F(HubRepository, FetchesATruncatedFileAgain) {
  for (const bool mirror : {false, true}) {
    fs::remove_all(cached);
    mock.change([&](MockHub::State& state) { state.mirror = mirror; });
    fetch("large");
    fs::resize_file(large_blob, 1234);
    {
      const ScopedVariable offline("HF_HUB_OFFLINE", "1");
      EXPECT_THAT(error_of([] { fetch("large"); }),
                  HasSubstr("has 1234 bytes, and should have 1000000"));
    }
    EXPECT_TRUE(fetch("large") == kLarge.content);
  }
}

TEST_F(HubRepository, TheCureForADamagedFileWorks) {
  const fs::path path = open().require("small");
  write_file(cached / "blobs" / kSmall.etag, "jello world\n");
  const std::string cure = cure_for_damaged(path);
  ASSERT_THAT(cure, AllOf(::testing::StartsWith("delete "), HasSubstr("load org/model")));
  fs::remove(cure.substr(0, cure.find(", then")).substr(sizeof("delete")));
  EXPECT_EQ(fetch("small"), kSmall.content);
}

TEST_F(HubRepository, ListsFilesWithoutFetchingThem) {
  const Repository repository = open();
  EXPECT_THAT(repository.files(), ElementsAre("large", "small"));
  EXPECT_TRUE(repository.has("large"));
  EXPECT_THAT(error_of([&] { repository.require("config.json"); }),
              HasSubstr("org/model has no config.json"));
  EXPECT_EQ(take_request_count(), 1);
}

TEST_F(HubRepository, ExplainsAnUnknownModelOrRevision) {
  fetch("small");
  const auto unknown = AllOf(HasSubstr("org/modle is neither a folder nor a model"),
                             HasSubstr("similar name on this machine is org/model"));
  EXPECT_THAT(error_of([] { Repository::open("org/modle"); }), unknown);
  set("HF_TOKEN", "hf_good");
  EXPECT_THAT(error_of([] { Repository::open("org/modle"); }), unknown);
  EXPECT_THAT(error_of([] { open("v9"); }), HasSubstr("org/model has no revision 'v9'"));
  mock.change([](MockHub::State& state) { state.mirror = true; });
  EXPECT_THAT(error_of([] { open("v9"); }), HasSubstr("with a revision 'v9'"));
}

TEST_F(HubRepository, ExplainsAGatedModel) {
  // Anyone may describe a gated model. Only its files are withheld.
  tamper([](const HubRequest& request, Reply& reply) {
    if (request.path.starts_with("/org")) {
      reply = {.status = request.headers.contains("authorization") ? 403 : 401,
               .headers = {{"X-Error-Code", "GatedRepo"}}};
    }
  });
  EXPECT_THAT(error_of([] { open().find("small"); }),
              AllOf(HasSubstr("gated, and no token"), HasSubstr(mock.hub.url() + "/org/model")));
  set("HF_TOKEN", "hf_good");
  EXPECT_THAT(error_of([] { fetch("small"); }), HasSubstr("token in HF_TOKEN gives no access"));
}

TEST_F(HubRepository, KeepsACachedGatedModelWhoseBranchHasMoved) {
  fetch("small");
  mock.change([](MockHub::State& state) {
    state.commit = kNewCommit;
    state.files["README.md"] = kSmall;
  });
  tamper([](const HubRequest& request, Reply& reply) {
    const bool is_public = !request.path.starts_with("/org") || request.path.ends_with(".md");
    if (!is_public && !request.headers.contains("authorization"))
      reply = {.status = 401, .headers = {{"X-Error-Code", "GatedRepo"}}};
  });
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(open().require("small"), snapshot / "small");
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              AllOf(HasSubstr("is gated"), HasSubstr("using the cached copy")));
  EXPECT_EQ(read_file(cached / "refs/main"), kCommit);

  set("HF_TOKEN", "hf_good");
  EXPECT_EQ(open().require("small"), cached / "snapshots" / kNewCommit / "small");
}

TEST_F(HubRepository, ExplainsABadTokenWithoutShowingIt) {
  answer_all_with({.status = 401, .headers = {{"X-Error-Message", "hf_secret is invalid"}}});
  for (const char* token : {"hf_secret", "hf_secret\r\nX-Injected: 1"}) {
    set("HF_TOKEN", token);
    EXPECT_THAT(error_of([] { open(); }),
                AllOf(HasSubstr("the token in HF_TOKEN"), Not(HasSubstr("hf_secret"))));
  }
  EXPECT_EQ(take_request_count(), 1);
}

TEST_F(HubRepository, ExplainsThatNothingIsCachedAndNothingReachable) {
  answer_all_with({.status = 0});
  EXPECT_THAT(error_of([] { open(); }),
              AllOf(HasSubstr("cannot reach " + mock.hub.url()), HasSubstr("check the network")));
  set("HF_ENDPOINT", "127.0.0.1");
  EXPECT_THAT(error_of([] { open(); }), HasSubstr("HF_ENDPOINT is not"));
  set("HF_HUB_OFFLINE", "true");
  EXPECT_THAT(error_of([] { open(); }),
              AllOf(HasSubstr("not cached"), HasSubstr("unset HF_HUB_OFFLINE")));
}

TEST_F(HubRepository, ChoosesTheCacheFolderAsHuggingfaceHubDoes) {
  set("HF_HOME", std::nullopt);
  set("XDG_CACHE_HOME", std::nullopt);
  set("HOME", "/me");
  EXPECT_EQ(hub::cache_folder().value, "/me/.cache/huggingface/hub");
  const std::vector<std::pair<const char*, std::string>> rising = {
      {"XDG_CACHE_HOME", "/me/x/huggingface/hub"},
      {"HF_HOME", "/me/x/hub"},
      {"HUGGINGFACE_HUB_CACHE", "/me/x"},
      {"HF_HUB_CACHE", "/me/x"}};
  for (const auto& [variable, folder] : rising) {
    set(variable, "~/x");
    EXPECT_EQ(hub::cache_folder().value, folder);
    EXPECT_EQ(hub::cache_folder().reason, variable);
  }
}

using FolderRepository = HubTest;

TEST_F(FolderRepository, FindsFiles) {
  write_file(home / "config.json", "{}");
  const Repository repository = Repository::open(home.path());
  EXPECT_EQ(repository.commit(), std::nullopt);
  EXPECT_EQ(repository.find("config.json"), home / "config.json");
  EXPECT_EQ(repository.find("other.json"), std::nullopt);
  EXPECT_THAT(error_of([&] { repository.require("other.json"); }),
              HasSubstr((home / "other.json").string()));
}

TEST_F(FolderRepository, DoesNotTakeABrokenFileForAnAbsentOne) {
  fs::create_symlink("nowhere", home / "link");
  fs::create_directory(home / "folder");
  write_file(home / "stub", "version https://git-lfs.github.com/spec/v1\nsize 5\n");
  const Repository repository = Repository::open(home.path());
  EXPECT_THAT(error_of([&] { repository.find("link"); }), HasSubstr("what it points to"));
  EXPECT_THAT(error_of([&] { repository.find("folder"); }), HasSubstr("not a regular file"));
  EXPECT_THAT(error_of([&] { repository.find("stub"); }), HasSubstr("git lfs pull"));
}

TEST_F(FolderRepository, ExplainsAWrongPathWithoutAskingTheHub) {
  fs::create_directory(home / "llama-small");
  write_file(home / "config.json", "{}");
  EXPECT_THAT(error_of([&] { Repository::open(home / "lama-small/"); }),
              AllOf(HasSubstr("there is no folder"), HasSubstr((home / "llama-small").string())));
  EXPECT_THAT(error_of([&] { Repository::open(home / "config.json"); }),
              AllOf(HasSubstr("is a file"), HasSubstr("such as " + home.path().string())));
  EXPECT_THAT(error_of([&] { Repository::open(home / "model.gguf"); }),
              HasSubstr("there is no file"));
  for (const char* name : {"", "./no-such", "a/b/c", "org/a--b", "org/..a", "org/a?b"}) {
    EXPECT_THAT(error_of([&] { Repository::open(name); }), HasSubstr("there is no folder"));
  }
  EXPECT_EQ(take_request_count(), 0);
}

}  // namespace
}  // namespace kbit::test
