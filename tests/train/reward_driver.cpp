// Applies a reward function to given texts, for tests/parity/test_metrics.py. Each line of input is
// the JSON list [function, completion, columns], and each line of output is a reward or an error.
#include <iostream>
#include <string>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "kbit/error.h"
#include "train/rewards/reward_set.h"

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    const kbit::Json request = kbit::parse_json(line, "the request");
    kbit::Json reply;
    try {
      const auto set = kbit::train::RewardSet::for_metrics({{request[0].get<std::string>()}});
      const kbit::RewardInput input{"\"\"", request[2].dump(), request[1].get<std::string>()};
      if (const auto reward = set.score({{input}}).totals[0]) reply = *reward;
    } catch (const kbit::Error& failure) {
      reply = failure.what();
    }
    std::cout << reply << '\n';
  }
}
