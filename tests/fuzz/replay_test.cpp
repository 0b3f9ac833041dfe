#include "fuzz/targets.h"
#include "support/support.h"

namespace kbit::fuzz {
namespace {

class Replay : public testing::TestWithParam<Target> {};

// A target that refused everything would find nothing, so each has a sound input too.
TEST_P(Replay, SoundInputsPassAndThoseThatOnceDidHarmAreRefused) {
  const fs::path folder = fs::path(KBIT_TESTS) / "fuzz/inputs" / GetParam().name;
  ASSERT_TRUE(fs::exists(folder / "sound"));
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
    const std::string refusal = run(GetParam(), read_file(file));
    EXPECT_EQ(refusal.empty(), file.filename().string().starts_with("sound")) << file << refusal;
  }
}

INSTANTIATE_TEST_SUITE_P(Fuzzers, Replay, testing::ValuesIn(targets().begin(), targets().end()),
                         [](const auto& each) { return std::string(each.param.name); });

}  // namespace
}  // namespace kbit::fuzz
