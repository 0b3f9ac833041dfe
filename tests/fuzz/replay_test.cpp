#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "base/random.h"
#include "fuzz/output_target.h"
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

// Each round replaces a few bytes of a sound output by a few of another, or by white space.
TEST(ModelOutputs, SplicesAreParsedAlikeInAnyChunks) {
  std::set<std::string> sorted;
  for (const auto& file : fs::directory_iterator(fs::path(KBIT_TESTS) / "fuzz/inputs/output"))
    sorted.insert(read_file(file.path()));
  const std::vector<std::string> inputs(sorted.begin(), sorted.end());
  const Target target{"output", model_output};
  Random random(0);
  for (int round = 0; round < 100; ++round) {
    std::string input = inputs[random.below(std::ssize(inputs))];
    const std::string other =
        round % 3 == 0 ? std::string(40, ' ') : inputs[random.below(std::ssize(inputs))];
    const std::int64_t start = static_cast<std::int64_t>(input.find('\n')) + 1;
    const std::int64_t at = start + random.below(std::ssize(input) - start);
    const std::int64_t removed = round % 2 == 0 ? 0 : random.below(30);
    const std::int64_t from = random.below(std::ssize(other));
    input.replace(at, removed, other, from, random.below(30));
    EXPECT_NO_THROW(run(target, input)) << input;
  }
}

}  // namespace
}  // namespace kbit::fuzz
