#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/random.h"
#include "engine/speculative/prompt_lookup.h"
#include "engine/speculative/speculator.h"
#include "engine/tiny_engine.h"
#include "support/support.h"

namespace kbit {
namespace {

TEST(PromptLookup, TakesTheLatestOfTheLongestMatchesAndRepeatsItsEnd) {
  // Returns the length of the match, and three draft tokens.
  const auto look_up = [](const std::vector<TokenId>& tokens) {
    Sequence sequence{.tokens = tokens};
    const DraftRequest request{.sequence = &sequence};
    std::vector<int> found;
    for (Proposal next; found.size() < 4; sequence.tokens.push_back(next.token)) {
      PromptLookup().propose({&request, 1}, {&next, 1});
      if (found.empty()) found.push_back(std::lround(3 * next.confidence / (1 - next.confidence)));
      found.push_back(next.token);
    }
    return found;
  };
  EXPECT_EQ(look_up({1})[1], kNoToken);
  EXPECT_EQ(look_up({1, 2, 3})[1], kNoToken);
  EXPECT_THAT(look_up({1, 2, 7, 8, 9, 2, 5, 1, 2}), testing::ElementsAre(2, 7, 8, 9));
  EXPECT_THAT(look_up({2, 7, 2, 8, 9, 2}), testing::ElementsAre(1, 8, 9, 2));
  EXPECT_THAT(look_up({4, 5, 4, 5}), testing::ElementsAre(2, 4, 5, 4));
}

/// Decoding on a fake clock, in milliseconds. The right token is always 0.
struct SimulatedRun {
  /// The time of the target's step with so many rows.
  std::function<double(int rows)> step = [](int rows) { return std::max(15.0, 5 + 1.9 * rows); };
  /// The drafter's times. The first is also what the Speculator is told to expect.
  double expected_pass = 1.5;
  double pass = 1.75;
  double prefill_token = 0.35;
  /// The mean probability that the drafter is right, given the number of steps so far.
  std::function<double(int steps)> chance = [](int) { return 0.75; };
  /// Whether the drafter's confidence tells anything. Otherwise it is always high.
  bool is_calibrated = true;
  int prompt = 40;
  int answer = 128;
  int answers = 1;
  int sequences = 1;
  /// Each time is multiplied by a factor from 1 to 1 + `noise`.
  double noise = 0;
  /// At this step, the process is suspended for a minute that is not counted.
  int stall = -1;
  std::uint64_t seed = 0;
};

class Simulation {
 public:
  explicit Simulation(SimulatedRun run) : run_(std::move(run)), random_(run_.seed) {}

  /// The time of plain decoding over that with speculation.
  double gain() {
    std::vector<std::unique_ptr<Drafter>> drafters;
    drafters.push_back(std::make_unique<FakeDrafter>(*this));
    Speculator speculator(std::move(drafters), [this] { return now_ + stalled_; });
    int tokens = 0;
    for (int answer = 0; answer < run_.answers; ++answer) {
      std::vector<Sequence> sequences(
          run_.sequences, {.tokens = std::vector(run_.prompt, 0), .prompt_length = run_.prompt});
      const int limit = run_.prompt + run_.answer;
      const auto is_running = [&](const Sequence& each) { return each.length() < limit; };
      while (std::ranges::all_of(sequences, is_running)) tokens += step(speculator, sequences);
      for (const Sequence& sequence : sequences) speculator.release(sequence);
    }
    return tokens * run_.step(run_.sequences) / run_.sequences * (1 + run_.noise / 2) / now_;
  }

 private:
  class FakeDrafter final : public Drafter {
   public:
    explicit FakeDrafter(Simulation& world) : world_(world), run_(world.run_) {}

    double relative_cost() const override { return run_.expected_pass / run_.step(1); }
    std::optional<int> prepare(const DraftRequest& request, int max_tokens) override {
      int& read = read_[request.sequence];
      const int lag = request.sequence->length() - read;
      if (lag > 12 && max_tokens < 16) return {};
      read += lag;
      const int tokens = lag > 12 ? std::min(lag, max_tokens) : 0;
      world_.spend(tokens * run_.prefill_token);
      return tokens;
    }
    void propose(std::span<const DraftRequest>, std::span<Proposal> proposals) override {
      world_.spend(run_.pass);
      const double mean = run_.chance(world_.steps_);
      for (Proposal& proposal : proposals) {
        const double chance = mean + std::min(mean, 1 - mean) * (2 * world_.uniform() - 1);
        proposal = {world_.uniform() < chance ? 0 : 1,
                    run_.is_calibrated ? static_cast<float>(chance) : 0.99F};
      }
    }
    void release(const Sequence& sequence) override { read_.erase(&sequence); }

   private:
    Simulation& world_;
    const SimulatedRun& run_;
    std::map<const Sequence*, int> read_;
  };

  double uniform() { return static_cast<double>(random_.below(1000)) / 1000; }
  void spend(double time) { now_ += time * (1 + run_.noise * uniform()); }

  /// Returns the number of new tokens.
  int step(Speculator& speculator, std::vector<Sequence>& sequences) {
    const int limit = run_.prompt + run_.answer;
    std::vector<DraftRequest> requests;
    requests.reserve(sequences.size());
    for (Sequence& sequence : sequences)
      requests.push_back({&sequence, limit - 1 - sequence.length(), limit});
    speculator.propose(requests, run_.sequences);
    int rows = 0;
    int tokens = 0;
    for (Sequence& sequence : sequences) {
      const int drafted = std::exchange(sequence.draft_tokens, 0);
      const int start = sequence.length() - drafted;
      const auto end = sequence.tokens.end();
      sequence.tokens.erase(std::find(end - drafted, end, 1), end);
      sequence.tokens.push_back(0);
      rows += 1 + drafted;
      tokens += sequence.length() - start;
    }
    EXPECT_LE(rows, kMaxVerifiedRows);
    spend(run_.step(rows));
    if (steps_++ == run_.stall) stalled_ = 60'000;
    speculator.commit();
    return tokens;
  }

  SimulatedRun run_;
  Random random_;
  double now_ = 0;
  double stalled_ = 0;
  int steps_ = 0;
};

/// The mean gain of a few runs.
double simulated_gain(SimulatedRun run) {
  constexpr int kRuns = 8;
  double sum = 0;
  for (run.seed = 0; run.seed < kRuns; ++run.seed) sum += Simulation(run).gain();
  return sum / kRuns;
}

std::function<double(int)> always(double chance) {
  return [chance](int) { return chance; };
}

TEST(Speculator, NeverLosesThreePercentAndGainsWhereDraftsAreAccepted) {
  for (const double cost : {0.02, 0.2, 0.5, 1.0, 3.0}) {
    // The drafter is free, as prompt lookup is, and each draft token adds `cost` of a step.
    SimulatedRun run{.step = [cost](int rows) { return 1 + (rows - 1) * cost; },
                     .expected_pass = 0,
                     .pass = 0,
                     .prefill_token = 0,
                     .is_calibrated = false,
                     .answer = 1000};
    for (const double chance : {0.0, 0.1, 0.3, 0.6, 0.9}) {
      run.chance = always(chance);
      EXPECT_GT(simulated_gain(run), 0.97) << cost << ", " << chance;
    }
    run.chance = [](int steps) { return steps / 7 % 2 == 0 ? 0.9 : 0; };
    EXPECT_GT(simulated_gain(run), 0.97) << cost;
  }
  EXPECT_GT(simulated_gain({.step = [](int rows) { return 0.9 + 0.1 * rows; },
                            .expected_pass = 0,
                            .pass = 0,
                            .chance = always(0.9),
                            .answer = 1000}),
            2);
}

TEST(Speculator, LosesUnderThreePercentToADraftModelThatIsAlwaysWrong) {
  for (const bool is_calibrated : {false, true}) {
    for (const double pass : {0.3, 1.75, 5.0, 20.0}) {
      for (const auto& [prompt, answer, answers, sequences] : {std::array{40, 128, 1, 1},
                                                               {4000, 128, 1, 1},
                                                               {40, 32, 1, 1},
                                                               {500, 10, 50, 1},
                                                               {40, 1000, 1, 1},
                                                               {300, 128, 2, 4}}) {
        const SimulatedRun run{.expected_pass = 0.85 * pass,
                               .pass = pass,
                               .prefill_token = pass / 5,
                               .chance = always(0),
                               .is_calibrated = is_calibrated,
                               .prompt = prompt,
                               .answer = answer,
                               .answers = answers,
                               .sequences = sequences};
        EXPECT_GT(Simulation(run).gain(), 0.97) << pass << ", " << prompt << ", " << answer;
      }
    }
  }
  // Once the drafter is known to be wrong, it is probed rarely.
  EXPECT_GT(Simulation({.chance = always(0), .answers = 40}).gain(), 0.99);
}

TEST(Speculator, GainsInAFirstAnswerWhateverThePromptAndTheNoise) {
  EXPECT_GT(simulated_gain({}), 1.8);
  EXPECT_GT(simulated_gain({.prompt = 4000}), 1.7);
  EXPECT_GT(simulated_gain({.noise = 1}), 1.6);
  EXPECT_GT(simulated_gain({.answers = 10}), 1.9);
}

TEST(Speculator, FindsACliffInTheStepTimes) {
  const auto cliff = [](int rows) { return rows <= 4 ? 14.0 + rows : 19 + 2.6 * rows; };
  EXPECT_GT(simulated_gain({.step = cliff, .answers = 10}), 1.55);
}

TEST(Speculator, BacksOffUnderLoad) {
  EXPECT_GT(simulated_gain({.answers = 4, .sequences = 2}), 1.3);
  for (const int sequences : {4, kMaxDraftedSequences})
    EXPECT_GT(simulated_gain({.answers = 4, .sequences = sequences}), 0.98) << sequences;
}

TEST(Speculator, ReturnsToADrafterThatHasBecomeRight) {
  const auto later = [](int steps) { return steps < 500 ? 0 : 0.8; };
  EXPECT_GT(simulated_gain({.chance = later, .answers = 20}), 1.4);
}

TEST(Speculator, RecoversFromAStalledStep) {
  for (const int stall : {0, 1, 2, 20})
    EXPECT_GT(simulated_gain({.answers = 5, .stall = stall}), 1.7) << stall;
}

/// Three answers that overlap in time, and how many draft tokens they accepted.
std::pair<std::vector<std::vector<TokenId>>, std::int64_t> answers_of(
    const test::TinySetup& setup, const SamplingParams& sampling) {
  test::TinyEngine engine(setup);
  for (int i = 0; i < 3; ++i) {
    engine->submit({.prompt = test::random_prompt(9 + i, i),
                    .max_tokens = 90 * (i + 1),
                    .sampling = sampling});
  }
  std::vector<std::vector<TokenId>> answers;
  for (const auto& [id, events] : engine.drain()) {
    answers.emplace_back();
    for (const Event& event : events) answers.back().push_back(event.token);
  }
  return {answers, engine->accepted_tokens()};
}

TEST(SpeculativeDecoding, ChangesNoToken) {
  const std::string switching = R"({"max_position_embeddings": 320,
      "original_max_position_embeddings": 200, "head_dim": 4, "rope_scaling": {"type": "longrope",
      "short_factor": [1, 1], "long_factor": [3, 5], "original_max_position_embeddings": 200}})";
  std::int64_t accepted = 0;
  for (const std::string& changes :
       {std::string("{}"), test::tiny_variants().at("mixtral"), switching}) {
    for (const int blocks : {64, 20}) {
      SamplingParams sampling;
      sampling.temperature = blocks == 64 ? 0 : 0.01F;
      sampling.repetition_penalty = blocks == 64 ? 1 : 1.02F;
      sampling.seed = 1;
      test::TinySetup setup{.limits = {blocks, 512, 8}, .changes = changes};
      const auto plain = answers_of(setup, sampling);
      setup.speculative = true;
      const auto speculative = answers_of(setup, sampling);
      EXPECT_EQ(speculative.first, plain.first) << changes;
      EXPECT_EQ(plain.second, 0);
      accepted += speculative.second;
    }
  }
  EXPECT_GT(accepted, 0);
}

}  // namespace
}  // namespace kbit
