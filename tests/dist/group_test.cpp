#include <gmock/gmock.h>

#include "backend/devices.h"
#include "base/random.h"
#include "dist/cores.h"
#include "dist/host_group.h"
#include "support/thread_ranks.h"

namespace kbit {
namespace {

TEST(HostGroup, AddsTheRanksInOrderAtEverySize) {
  const auto term_of = [](int rank, int count) {
    Random random(rank);
    std::vector<float> values(count);
    for (float& value : values) value = random.normal();
    return values;
  };
  for (const int ranks : {2, 3, 5}) {
    // The last is summed in two rounds.
    for (const int count : {1, 7, 20'001}) {
      std::vector<float> expected = term_of(0, count);
      for (int rank = 1; rank < ranks; ++rank)
        std::ranges::transform(expected, term_of(rank, count), expected.begin(), std::plus());
      test::on_ranks(ranks, [&](Transport& transport) {
        const auto backend = open_device("reference", 1);
        const Tensor x = backend->upload(term_of(transport.rank(), count));
        HostGroup(transport, 0, ranks).all_reduce_sum(x);
        EXPECT_TRUE(backend->download<float>(x) == expected) << ranks << " ranks, " << count;
      });
    }
  }
}

TEST(Cores, AreDividedAlongNumaNodes) {
  // Nodes of four cores and of two.
  const std::vector<Core> cores{{0, {0}}, {0, {1}}, {0, {2}}, {0, {3}}, {1, {4}}, {1, {5}}};
  const auto shares = [&](int count) {
    std::string text;
    for (int index = 0; index < count; ++index) {
      for (const Core& core : cores_for_rank(cores, index, count))
        text += std::to_string(core.cpus[0]);
      text += ' ';
    }
    return text;
  };
  EXPECT_EQ(shares(1), "012345 ");
  EXPECT_EQ(shares(2), "0123 45 ");
  EXPECT_EQ(shares(3), "01 23 45 ");
  EXPECT_EQ(shares(4), "01 23 4 5 ");
  EXPECT_EQ(shares(8), "0 1 2 3 4 4 5 5 ");
}

}  // namespace
}  // namespace kbit
