// libFuzzer's hooks. KBIT_FUZZ_TARGET names the target.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/os/machine.h"
#include "base/random.h"
#include "fuzz/targets.h"
#include "kbit/runtime.h"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" size_t LLVMFuzzerMutate(std::uint8_t* data, size_t size, size_t most);

namespace kbit::fuzz {
namespace {

/// In a long list or map, such as a vocabulary, only a few members stand for all.
void collect_nodes(Json& node, Random& random, std::vector<Json*>& nodes, int depth = 0) {
  nodes.push_back(&node);
  if (!node.is_structured() || depth > 20) return;
  for (Json& member : node) {
    if (random.below(static_cast<std::int64_t>(node.size())) < 40)
      collect_nodes(member, random, nodes, depth + 1);
  }
}

/// Changing bytes mostly gives text that is no JSON, and then reaches nothing behind the reader.
void mutate_tree(Json& root, Random& random) {
  static const Json kAwkward = Json::parse(R"([null, true, false, "", "a", [], {}, [[]], [null], 0,
      1, 2, 3, -1, 63, 258, 65536, 2147483647, 2147483648, -2147483648, 4294967296, 0.5, 1e-300,
      9223372036854775807, -9223372036854775808, 18446744073709551615, 1e300, -1e300, "\u0000"])");
  std::vector<Json*> nodes;
  collect_nodes(root, random, nodes);
  Json& node = *nodes[random.below(std::ssize(nodes))];
  Json other = *nodes[random.below(std::ssize(nodes))];
  const std::int64_t way = random.below(4);
  if (way == 0) {
    node = std::move(other);
  } else if (way == 1 && node.is_structured() && !node.empty()) {
    node.erase(std::next(node.begin(), random.below(std::ssize(node))));
  } else if (way == 2 && node.is_object() && other.is_object()) {
    node.update(other);
  } else if (way == 2 && node.is_array()) {
    node.push_back(std::move(other));
  } else {
    node = kAwkward[random.below(std::ssize(kAwkward))];
  }
}

/// Empty unless the content is JSON, or a safetensors file, whose header is.
std::string with_mutated_json(std::string_view input, Random random) {
  const std::string_view place = input.substr(0, input.find('\n') + 1);
  std::string_view text = input.substr(place.size());
  std::string_view rest;
  std::uint64_t length = 0;
  const bool has_length = place.ends_with(".safetensors\n") && text.size() > sizeof(length);
  if (has_length) {
    std::memcpy(&length, text.data(), sizeof(length));
    text.remove_prefix(sizeof(length));
    rest = text.substr(std::min(length, text.size()));
    text.remove_suffix(rest.size());
  }
  if (std::ranges::count(text, '[') > 2000) return {};
  Json tree = Json::parse(text, nullptr, false);
  if (tree.is_discarded()) return {};
  mutate_tree(tree, random);
  const std::string mutated = tree.dump();
  length = mutated.size();
  std::string result(place);
  if (has_length) result.append(reinterpret_cast<const char*>(&length), sizeof(length));
  return result.append(mutated).append(rest);
}

}  // namespace
}  // namespace kbit::fuzz

extern "C" size_t LLVMFuzzerCustomMutator(std::uint8_t* data, size_t size, size_t most,
                                          unsigned seed) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::string mutated =
      seed % 2 == 0 ? kbit::fuzz::with_mutated_json(input, kbit::Random(seed)) : "";
  if (mutated.empty() || mutated.size() > most) return LLVMFuzzerMutate(data, size, most);
  std::ranges::copy(mutated, data);
  return mutated.size();
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
  static const kbit::fuzz::Target kTarget = [] {
    kbit::set_log_handler({.message = [](kbit::LogLevel, std::string_view) {}});
    const auto all = kbit::fuzz::targets();
    const auto found = std::ranges::find(all, kbit::environment("KBIT_FUZZ_TARGET").value_or(""),
                                         &kbit::fuzz::Target::name);
    if (found == all.end()) std::abort();
    return *found;
  }();
  kbit::fuzz::run(kTarget, {reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
