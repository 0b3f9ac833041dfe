#include "text/tokenizer/vocabulary.h"

#include <bit>
#include <functional>

#include "base/error.h"

namespace kbit::text {
namespace {

std::uint32_t hash_token(std::string_view token) {
  return static_cast<std::uint32_t>(std::hash<std::string_view>()(token));
}

}  // namespace

Vocabulary::Vocabulary(size_t capacity) : slots_(std::bit_ceil(2 * capacity + 1)) {
  entries_.reserve(capacity);
}

bool Vocabulary::add(std::string_view token, TokenId id) {
  KBIT_CHECK(id >= 0 && id <= kMaxId);
  const std::uint32_t hash = hash_token(token);
  Slot& slot = slots_[probe(token, hash)];
  if (slot.id >= 0 || !spelling(id).empty()) return false;
  KBIT_CHECK(static_cast<size_t>(count_) < slots_.size() / 2);
  if (id >= size()) entries_.resize(id + 1);
  entries_[id] = {static_cast<std::uint32_t>(spellings_.size()),
                  static_cast<std::uint32_t>(token.size())};
  spellings_ += token;
  slot = {hash, id};
  ++count_;
  return true;
}

std::optional<TokenId> Vocabulary::id_of(std::string_view token) const {
  const TokenId id = slots_[probe(token, hash_token(token))].id;
  return id >= 0 ? std::optional(id) : std::nullopt;
}

std::string_view Vocabulary::spelling(TokenId id) const {
  if (id < 0 || id >= size()) return {};
  return {spellings_.data() + entries_[id].offset, entries_[id].length};
}

size_t Vocabulary::probe(std::string_view token, std::uint32_t hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t at = hash & mask;; at = (at + 1) & mask) {
    const Slot& slot = slots_[at];
    if (slot.id < 0 || (slot.hash == hash && spelling(slot.id) == token)) return at;
  }
}

}  // namespace kbit::text
