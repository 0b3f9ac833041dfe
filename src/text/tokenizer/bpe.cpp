#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"

namespace kbit::text {

Bpe::Bpe(Vocabulary vocabulary, std::span<const Merge> merges, Options options)
    : vocabulary_(std::move(vocabulary)),
      options_(options),
      merges_(std::bit_ceil(2 * merges.size() + 1)) {
  for (const Merge& merge : merges) {
    merges_[probe(merge.left, merge.right)] = merge;
    joinable_.set(seam(merge.left, merge.right));
  }
  if (!options_.byte_fallback) return;
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    byte_ids_[byte] = vocabulary_.id_of(fmt::format("<0x{:02X}>", byte));
  }
}

std::vector<Bpe::Merge> Bpe::merges() const {
  std::vector<Merge> listed = merges_;
  std::erase_if(listed, [](const Merge& merge) { return merge.joined < 0; });
  std::ranges::sort(listed, {}, [](const Merge& m) { return std::pair(m.rank, m.left); });
  return listed;
}

size_t Bpe::probe(TokenId left, TokenId right) const {
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const std::uint64_t pair = static_cast<std::uint64_t>(left) * (Vocabulary::kMaxId + 1) + right;
  const size_t mask = merges_.size() - 1;
  for (size_t at = (pair * kGoldenRatio >> 40) & mask;; at = (at + 1) & mask) {
    const Merge& merge = merges_[at];
    if (merge.joined < 0 || (merge.left == left && merge.right == right)) return at;
  }
}

size_t Bpe::seam(TokenId left, TokenId right) const {
  const std::string_view before = vocabulary_.spelling(left);
  const std::string_view after = vocabulary_.spelling(right);
  if (before.empty() || after.empty()) return 0;
  return static_cast<unsigned char>(before.back()) << 8 | static_cast<unsigned char>(after.front());
}

std::vector<Bpe::Merge> all_merges(const Vocabulary& vocabulary) {
  // Looking up both sides of every cut would take quadratic time on a very long token.
  std::vector<bool> has_length;
  for (TokenId id = 0; id < vocabulary.size(); ++id) {
    const size_t length = vocabulary.spelling(id).size();
    if (length >= has_length.size()) has_length.resize(length + 1);
    has_length[length] = true;
  }
  std::vector<Bpe::Merge> merges;
  for (TokenId id = 0; id < vocabulary.size(); ++id) {
    const std::string_view token = vocabulary.spelling(id);
    for (size_t cut = 1; cut < token.size(); ++cut) {
      if (!has_length[cut] || !has_length[token.size() - cut]) continue;
      if (!utf8::starts_character(token[cut])) continue;
      const std::optional<TokenId> left = vocabulary.id_of(token.substr(0, cut));
      const std::optional<TokenId> right = left ? vocabulary.id_of(token.substr(cut)) : left;
      if (left && right) merges.push_back({*left, *right, id, id});
    }
  }
  return merges;
}

void Bpe::Encoder::encode(std::string_view piece, std::vector<TokenId>& ids) {
  if (bpe_.options_.ignore_merges) {
    if (const std::optional<TokenId> id = bpe_.vocabulary_.id_of(piece); id && allowed(*id)) {
      ids.push_back(*id);
      return;
    }
  }
  spell(piece);
  // Some tokenizers make one piece of a whole document. Splitting it wherever no merge can span the
  // boundary changes nothing, and keeps the queue about as short as a word.
  const std::span<const TokenId> letters = letters_;
  size_t start = 0;
  for (size_t end = 1; end <= letters.size(); ++end) {
    if (end < letters.size() && bpe_.joinable_[bpe_.seam(letters[end - 1], letters[end])]) continue;
    merge(letters.subspan(start, end - start), ids);
    start = end;
  }
}

void Bpe::Encoder::spell(std::string_view piece) {
  const Options& options = bpe_.options_;
  const auto byte_id = [&](char byte) { return bpe_.byte_ids_[static_cast<unsigned char>(byte)]; };
  letters_.clear();
  bool after_unknown = false;
  while (!piece.empty()) {
    const std::string_view character = piece.substr(0, utf8::first(piece).length);
    piece.remove_prefix(character.size());
    const bool fuses = std::exchange(after_unknown, false) && options.fuse_unknown;
    if (const std::optional<TokenId> id = bpe_.vocabulary_.id_of(character)) {
      letters_.push_back(*id);
    } else if (std::ranges::all_of(character, [&](char c) { return byte_id(c).has_value(); })) {
      for (const char byte : character) letters_.push_back(*byte_id(byte));
    } else if (options.unknown_id) {
      if (!fuses) letters_.push_back(*options.unknown_id);
      after_unknown = true;
    }
  }
}

void Bpe::Encoder::merge(std::span<const TokenId> run, std::vector<TokenId>& ids) {
  const auto count = static_cast<std::int32_t>(run.size());
  symbols_.clear();
  symbols_.reserve(run.size());
  for (std::int32_t i = 0; i < count; ++i) {
    symbols_.push_back({run[i], i - 1, i + 1 < count ? i + 1 : -1});
  }
  queue_.start(run.size());
  for (std::int32_t i = 0; i + 1 < count; ++i) enqueue(i);

  while (const std::optional<MergeQueue::Item> best = queue_.pop()) {
    Symbol& left = symbols_[best->position];
    if (left.rank != best->rank) continue;  // A neighbour has merged since.

    Symbol& right = symbols_[left.next];
    left.id = left.joined;
    left.next = right.next;
    left.rank = right.rank = -1;
    if (left.previous >= 0) enqueue(left.previous);
    if (left.next >= 0) {
      symbols_[left.next].previous = best->position;
      enqueue(best->position);
    }
  }
  for (std::int32_t at = 0; at >= 0; at = symbols_[at].next) ids.push_back(symbols_[at].id);
}

void Bpe::Encoder::enqueue(std::int32_t position) {
  Symbol& left = symbols_[position];
  const Merge& found = bpe_.merges_[bpe_.probe(left.id, symbols_[left.next].id)];
  left.rank = found.joined >= 0 && allowed(found.joined) ? found.rank : -1;
  left.joined = found.joined;
  if (left.rank >= 0) queue_.push({left.rank, position});
}

}  // namespace kbit::text
