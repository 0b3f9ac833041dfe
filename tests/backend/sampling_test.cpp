#include <cmath>

#include "backend/devices.h"
#include "support/support.h"

namespace kbit {
namespace {

/// How often each token of probabilities 0.5, 0.25, 0.15 and 0.1 is drawn, over many seeds.
std::vector<double> drawn_frequencies(SamplingParams sampling,
                                      std::span<const TokenId> history = {}) {
  constexpr int kDraws = 20000;
  const auto backend = open_device("cpu", 1);
  std::vector<float> logits;
  std::vector<SampleRequest> draws;
  for (sampling.seed = 0; sampling.seed < kDraws; ++sampling.seed) {
    for (const float p : {0.5F, 0.25F, 0.15F, 0.1F}) logits.push_back(std::log(p));
    draws.push_back({sampling, history});
  }
  std::vector<double> frequencies(4);
  for (const TokenId id :
       backend->download<TokenId>(backend->sample(backend->upload(logits, kDraws), draws))) {
    frequencies.at(id) += 1.0 / kDraws;
  }
  return frequencies;
}

auto near_frequencies(const std::vector<double>& weights) {
  const double total = weights[0] + weights[1] + weights[2] + weights[3];
  std::vector<testing::Matcher<double>> frequencies;
  frequencies.reserve(weights.size());
  for (const double w : weights)
    frequencies.push_back(testing::DoubleNear(w / total, w > 0 ? 0.012 : 0));
  return testing::ElementsAreArray(frequencies);
}

TEST(Sampling, DrawsFollowTheProbabilities) {
  EXPECT_THAT(drawn_frequencies({}), near_frequencies({1, 0, 0, 0}));
  EXPECT_THAT(drawn_frequencies({.temperature = 1}), near_frequencies({50, 25, 15, 10}));
  EXPECT_THAT(drawn_frequencies({.temperature = 0.5}), near_frequencies({2500, 625, 225, 100}));
}

TEST(Sampling, FiltersKeepWhatTransformersKeeps) {
  EXPECT_THAT(drawn_frequencies({.temperature = 1, .top_k = 3}), near_frequencies({50, 25, 15, 0}));
  EXPECT_THAT(drawn_frequencies({.temperature = 1, .top_p = 0.8F}),
              near_frequencies({50, 25, 15, 0}));
  EXPECT_THAT(drawn_frequencies({.temperature = 1, .min_p = 0.4F}),
              near_frequencies({50, 25, 0, 0}));
  // Top-p sees the probabilities that top-k left: 75 / 90 is past 0.8.
  EXPECT_THAT(drawn_frequencies({.temperature = 1, .top_k = 3, .top_p = 0.8F}),
              near_frequencies({50, 25, 0, 0}));
}

TEST(Sampling, ARepeatedTokenIsPenalizedOnce) {
  const std::vector<TokenId> history{0, 0, 0};
  EXPECT_THAT(drawn_frequencies({.repetition_penalty = 2, .temperature = 1}, history),
              near_frequencies({25, 25, 15, 10}));
}

}  // namespace
}  // namespace kbit
