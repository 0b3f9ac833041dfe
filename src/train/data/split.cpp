#include "train/data/split.h"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/random.h"
#include "base/strings.h"
#include "train/data/shuffle.h"

namespace kbit::train {
namespace {

std::uint64_t hash_message(std::uint64_t hash, const Json& message) {
  for (const char* key : {"role", "content"})
    hash = hash_text(hash, trim(message[key].get_ref<const std::string&>()));
  for (const Json& call : message.value("tool_calls", Json::array()))
    hash = hash_text(hash, dump_json(call["function"]));
  return hash_text(hash, message.value("reasoning_content", ""));
}

double hash_to_unit_interval(const Split& split, const RowKey& key) {
  const std::uint64_t hash = split.by == Split::By::prompt ? key.prompt : key.whole;
  return std::ldexp(static_cast<double>(mix_bits(hash ^ mix_bits(split.seed)) >> 11), -53);
}

std::vector<bool> mask_by_shuffle(const Split& split, const RowKeys& keys) {
  const std::int64_t good = std::ranges::count_if(keys, &std::optional<RowKey>::has_value);
  const auto held =
      std::max<std::int64_t>(1, std::llround(split.fraction * static_cast<double>(good)));
  const std::vector<std::int64_t> ranks = shuffled(good, split.seed, kHeldOutStream);
  std::vector<bool> mask(keys.size());
  auto rank = ranks.begin();
  for (size_t i = 0; i < keys.size(); ++i) mask[i] = keys[i] && *rank++ < held;
  return mask;
}

/// Too many are held out when many rows share a prompt, such as chats that all open with a
/// greeting.
bool holds_out_too_many(const std::vector<bool>& mask, double asked) {
  constexpr double kSlackRows = 10;
  const auto held = static_cast<double>(std::count(mask.begin(), mask.end(), true));
  return held > static_cast<double>(mask.size()) * (asked + (1 - asked) / 4) + kSlackRows;
}

std::uint64_t digest_of_held_out(const RowKeys& keys, const std::vector<bool>& mask) {
  std::uint64_t sum = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (const std::optional<RowKey>& key = keys[i]; key && mask[i]) sum += key->whole;
  }
  return sum;
}

}  // namespace

std::uint64_t hash_text(std::uint64_t hash, std::string_view text) {
  for (const char byte : text) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return mix_bits(hash ^ text.size());
}

// Stored splits depend on what this feeds to `hash_text`.
RowKey::RowKey(const Sample& sample) {
  if (const auto* text = std::get_if<TextSample>(&sample)) {
    const std::uint64_t own = hash_text(0, trim(text->prompt));
    whole = hash_text(own, trim(text->completion));
    prompt = text->prompt.empty() ? whole : own;
    return;
  }
  const auto& chat = std::get<ChatSample>(sample);
  std::optional<std::uint64_t> before_answer;
  whole = hash_text(0, dump_json(chat.context));
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    if (!before_answer && chat.is_answer(i)) before_answer = whole;
    whole = hash_message(whole, chat.messages[i]);
  }
  prompt = before_answer.value_or(whole);
}

std::vector<bool> Split::held_out_mask(const RowKeys& keys) const {
  if (by == By::shuffle) return mask_by_shuffle(*this, keys);
  std::vector<bool> held_out(keys.size());
  for (size_t i = 0; i < keys.size() && by != By::nothing; ++i) {
    const std::optional<RowKey>& key = keys[i];
    held_out[i] = key && (by == By::files || hash_to_unit_interval(*this, *key) < fraction);
  }
  return held_out;
}

bool Split::ensure_both_sides(const RowKeys& keys) {
  if (by != By::prompt && by != By::whole_row) return false;
  double first = 1;
  double last = 0;
  for (const std::optional<RowKey>& key : keys) {
    if (!key) continue;
    first = std::min(first, hash_to_unit_interval(*this, *key));
    last = std::max(last, hash_to_unit_interval(*this, *key));
  }
  const double asked = fraction;
  if (first < last) fraction = std::clamp(fraction, std::nextafter(first, 1.0), last);
  if (by == By::prompt && (first >= last || holds_out_too_many(held_out_mask(keys), asked))) {
    by = By::whole_row;
    fraction = asked;
    ensure_both_sides(keys);
    return true;
  }
  if (first >= last) {
    throw error(
        "--eval-fraction leaves none to train on, since the data has only one usable row, "
        "or copies of one")
        .cure("add rows, or hold none out");
  }
  return fraction != asked;
}

void Split::count(const RowKeys& keys) {
  const std::vector<bool> held_out = held_out_mask(keys);
  rows = std::count(held_out.begin(), held_out.end(), true);
  digest = digest_of_held_out(keys, held_out);
}

std::vector<bool> Split::recover_mask(const RowKeys& keys) const {
  std::vector<bool> held_out = held_out_mask(keys);
  std::int64_t found = 0;
  for (auto&& is_held_out : held_out) is_held_out = is_held_out && found++ < rows;
  if (found >= rows && digest_of_held_out(keys, held_out) == digest) return held_out;
  throw error("the data does not have the {} that the adapter's run held out", counted(rows, "row"))
      .cure("{}, or leave out --held-out to score every row",
            by == By::files
                ? spell_options("they were not split from its training data, so give --data the "
                                "run's --eval-data, or its folder of splits")
                : spell_options("give --data the run's training data as it was then"));
}

}  // namespace kbit::train
