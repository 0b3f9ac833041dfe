#include "base/files.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/os/machine.h"
#include "support/support.h"

namespace kbit {
namespace {

using test::error_of;
using testing::AllOf;
using testing::HasSubstr;

TEST(Files, AnAtomicFileAppearsWholeOrNotAtAll) {
  const test::TempFolder folder;
  write_file(folder / "a", "old");
  {
    AtomicFile abandoned(folder / "a");
    abandoned.write("new");
  }
  EXPECT_EQ(read_file(folder / "a"), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
  write_file(folder / "a", "new");
  EXPECT_EQ(read_file(folder / "a"), "new");
}

TEST(Files, AReleasedMappingCanStillBeRead) {
  const test::TempFolder folder;
  write_file(folder / "a", std::string(10000, 'x'));
  const MappedFile file(folder / "a");
  file.populate(file.bytes().subspan(1));
  file.release(file.bytes().subspan(5000, 10));
  EXPECT_EQ(file.bytes()[5001], std::byte{'x'});
}

TEST(Files, ErrorsNameTheFileAndTheCause) {
  const test::TempFolder folder;
  EXPECT_THAT(error_of([&] { read_file(folder / "absent"); }),
              AllOf(HasSubstr("absent"), HasSubstr("No such file")));
  EXPECT_THAT(error_of([&] { read_file(folder.path()); }), HasSubstr("Is a directory"));
  EXPECT_THAT(error_of([&] { write_file(folder / "no/where", ""); }), HasSubstr("no/where"));
}

TEST(Files, BadJsonIsNamedAndDepthIsBounded) {
  const test::TempFolder folder;
  const auto message_for = [&](const std::string& content) {
    write_file(folder / "c.json", content);
    return error_of([&] { read_json_object(folder / "c.json"); });
  };
  EXPECT_THAT(message_for("{\n\"a\": }"), AllOf(HasSubstr("c.json"), HasSubstr("line 2")));
  EXPECT_THAT(message_for("[]"), HasSubstr("array"));
  EXPECT_THAT(message_for(std::string(100000, '[')), HasSubstr("nested"));
}

TEST(Machine, MaxMemoryOnlyLowersTheBudget) {
  EXPECT_EQ(memory_budget(1000).value, 1000);
  EXPECT_EQ(memory_budget(1000).reason, "--max-memory");
  EXPECT_LT(memory_budget(UINT64_MAX).value, UINT64_MAX);
}

}  // namespace
}  // namespace kbit
