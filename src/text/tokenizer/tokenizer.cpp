#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <utility>

#include "base/utf8.h"
#include "text/tokenizer/formats/tokenizer_files.h"
#include "text/tokenizer/formats/tokenizer_json.h"

namespace kbit::text {
namespace {

/// Returns the parts of `ranges` that lie within `part`, relative to its start.
std::vector<ByteRange> ranges_within(std::span<const ByteRange> ranges, ByteRange part) {
  std::vector<ByteRange> within;
  for (auto range = std::ranges::upper_bound(ranges, part.begin, {}, &ByteRange::end);
       range != ranges.end() && range->begin < part.end; ++range) {
    within.push_back({std::max(range->begin, part.begin) - part.begin,
                      std::min(range->end, part.end) - part.begin});
  }
  return within;
}

}  // namespace

Reservation reserve_to_encode(size_t bytes, Reservation& memory) {
  constexpr Reservation::Purpose kPurpose{"the text to tokenize", "shorten it"};
  // Each byte needs about 40 bytes as a BPE symbol, and normalization can triple the text.
  Reservation working = memory.sibling();
  working.add(120 * bytes, kPurpose);
  memory.add(2 * sizeof(TokenId) * bytes, kPurpose);
  return working;
}

std::shared_ptr<const Tokenizer> Tokenizer::load(const Repository& repository,
                                                 const TokenizerClass& tokenizer_class) {
  return std::make_shared<const Tokenizer>(read_tokenizer_files(repository, tokenizer_class));
}

std::shared_ptr<const Tokenizer> Tokenizer::from_json(std::string_view tokenizer_json) {
  return std::make_shared<const Tokenizer>(read_tokenizer_json(tokenizer_json));
}

Tokenizer::Tokenizer(Pipeline pipeline)
    : pipeline_(std::move(pipeline)), special_(pipeline_.bpe.vocabulary().size()) {
  for (const auto& [id, token] : pipeline_.added_tokens.by_id()) {
    if (id >= size()) special_.resize(id + 1);
    special_[id] = token.special;
    added_spellings_[id] =
        token.normalized ? normalize(pipeline_.normalizers, {token.content}).text : token.content;
    (token.normalized ? normalized_tokens_ : raw_tokens_).add(added_spellings_[id], id, token);
  }
  for (const TokenId id : pipeline_.special_ids) special_[id] = true;
  for (const TokenId id : pipeline_.whole_ids) {
    if (added_spellings_.contains(id)) continue;
    normalized_tokens_.add(spelling(id), id, {.special = special_[id]});
  }
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  std::vector<TokenId> ids;
  if (add_special_tokens) ids = pipeline_.start_ids;
  append_ids(text, {}, ids);
  if (add_special_tokens) ids.insert(ids.end(), pipeline_.end_ids.begin(), pipeline_.end_ids.end());
  return ids;
}

std::vector<TokenId> Tokenizer::encode_guarded(std::string_view text,
                                               std::span<const ByteRange> untrusted) const {
  std::vector<TokenId> ids;
  append_ids(text, untrusted, ids);
  return ids;
}

void Tokenizer::append_ids(std::string_view text, std::span<const ByteRange> untrusted,
                           std::vector<TokenId>& ids) const {
  utf8::require_valid(text, "the text to tokenize");
  // BPE must not merge untrusted characters into a special token that is also in the vocabulary.
  Bpe::Encoder bpe(pipeline_.bpe, untrusted.empty() ? nullptr : &special_);
  const PieceSink encode_piece = [&](Piece piece) { bpe.encode(piece.text, ids); };
  const auto add_token = [&](TokenId id) { ids.push_back(id); };

  raw_tokens_.split(text, untrusted, add_token, [&](ByteRange segment) {
    const MarkedText normal =
        normalize(pipeline_.normalizers, {std::string(text.substr(segment.begin, segment.size())),
                                          ranges_within(untrusted, segment), segment.begin == 0});
    normalized_tokens_.split(normal.text, normal.marks, add_token, [&](ByteRange part) {
      const Piece piece{.text = std::string_view(normal.text).substr(part.begin, part.size()),
                        .starts_text = normal.starts_text && part.begin == 0};
      pre_tokenize(pipeline_.pre_tokenizers, piece, encode_piece);
    });
  });
}

std::string Tokenizer::detokenize(std::span<const TokenId> ids, bool skip_special_tokens) const {
  Detokenizer detokenizer(pipeline_.detokenizer_rules);
  std::string text;
  for (const TokenId id : ids) {
    if (!skip_special_tokens || !is_special(id)) text += detokenizer.push(spelling(id));
  }
  return text + detokenizer.finish();
}

std::optional<TokenId> Tokenizer::id_of(std::string_view token) const {
  if (const std::optional<TokenId> id = pipeline_.added_tokens.id_of(token)) return id;
  return pipeline_.bpe.vocabulary().id_of(token);
}

std::string_view Tokenizer::spelling(TokenId id) const {
  const auto added = added_spellings_.find(id);
  return added != added_spellings_.end() ? added->second : pipeline_.bpe.vocabulary().spelling(id);
}

}  // namespace kbit::text
