#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kbit/tokenizer.h"
#include "text/tokenizer/merge_queue.h"
#include "text/tokenizer/vocabulary.h"

namespace kbit::text {

/// Byte-pair encoding (BPE): start from characters, and keep merging the pair of lowest rank.
class Bpe {
 public:
  struct Merge {
    TokenId left = -1;
    TokenId right = -1;
    TokenId joined = -1;
    /// The lowest rank merges first, and among equal ranks the leftmost pair.
    std::int32_t rank = 0;
  };

  struct Options {
    /// The id for a character that has no token. Without it, such a character is dropped.
    std::optional<TokenId> unknown_id;
    /// Whether consecutive unknown characters become a single `unknown_id`.
    bool fuse_unknown = false;
    /// Whether an unknown character becomes the byte tokens <0x00> to <0xFF> instead.
    bool byte_fallback = false;
    /// A piece that is in the vocabulary is one token, whatever the merges would make of it.
    bool ignore_merges = false;
  };

  class Encoder;

  Bpe() : Bpe(Vocabulary(), {}, {}) {}
  /// If a pair has several merges, the last one counts.
  Bpe(Vocabulary vocabulary, std::span<const Merge> merges, Options options);

  const Vocabulary& vocabulary() const { return vocabulary_; }
  const Options& options() const { return options_; }
  /// Returns the merges in order of rank.
  std::vector<Merge> merges() const;

 private:
  /// Returns the slot that holds the pair's merge, or the free slot where it belongs.
  size_t probe(TokenId left, TokenId right) const;
  /// Returns the last byte of `left` and the first of `right`, as an index of `joinable_`.
  size_t seam(TokenId left, TokenId right) const;

  Vocabulary vocabulary_;
  Options options_;
  /// An open-addressing hash table of the merges.
  std::vector<Merge> merges_;
  /// The byte pairs that some merge joins. No token can span any other pair.
  std::bitset<1 << 16> joinable_;
  std::array<std::optional<TokenId>, 256> byte_ids_;
};

/// Returns every way of making a token from two others, ranked by the id of that token. These are
/// the merges of formats that list none.
std::vector<Bpe::Merge> all_merges(const Vocabulary& vocabulary);

/// Encodes with one thread's scratch buffers.
class Bpe::Encoder {
 public:
  /// No merge makes a token whose id is set in `forbidden`, if that is given.
  Encoder(const Bpe& bpe, const std::vector<bool>* forbidden) : bpe_(bpe), forbidden_(forbidden) {}

  /// Appends the ids of `piece`, which is valid UTF-8.
  void encode(std::string_view piece, std::vector<TokenId>& ids);

 private:
  /// An item of a doubly linked list, in which -1 means none.
  struct Symbol {
    TokenId id;
    std::int32_t previous;
    std::int32_t next;
    /// The rank and the result of merging with the next symbol, or -1.
    std::int32_t rank = -1;
    TokenId joined = -1;
  };

  bool allowed(TokenId id) const { return forbidden_ == nullptr || !(*forbidden_)[id]; }
  void spell(std::string_view piece);
  void merge(std::span<const TokenId> run, std::vector<TokenId>& ids);
  void enqueue(std::int32_t position);

  const Bpe& bpe_;
  const std::vector<bool>* forbidden_;
  std::vector<TokenId> letters_;
  std::vector<Symbol> symbols_;
  MergeQueue queue_;
};

}  // namespace kbit::text
