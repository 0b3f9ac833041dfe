#include "text/tokenizer/formats/sentencepiece.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/utf8.h"
#include "text/tokenizer/formats/protobuf.h"

namespace kbit::text {
namespace {

constexpr const char* kSpaceSymbol = "▁";

/// The messages of sentencepiece_model.proto, with their defaults.
struct ModelProto {
  enum class Type : std::uint64_t { normal = 1, unknown, control, user_defined, unused, byte };
  struct Piece {
    std::string_view text;
    float score = 0;
    Type type = Type::normal;
  };

  std::vector<Piece> pieces;
  std::uint64_t model_type = 1;
  bool whitespace_as_suffix = false;
  bool byte_fallback = false;
  std::uint64_t eos_id = 2;
  bool has_character_map = false;
  bool add_dummy_prefix = true;
  bool remove_extra_whitespaces = true;
  bool escape_whitespaces = true;
};

ModelProto::Piece parse_piece(std::string_view message) {
  ModelProto::Piece piece;
  while (const auto field = take_field(message)) {
    const auto [number, value, bytes] = *field;
    if (number == 1) piece.text = bytes;
    if (number == 2) piece.score = std::bit_cast<float>(static_cast<std::uint32_t>(value));
    if (number == 3) piece.type = static_cast<ModelProto::Type>(value);
  }
  return piece;
}

void parse_trainer_spec(std::string_view message, ModelProto& model) {
  while (const auto field = take_field(message)) {
    if (field->number == 3) model.model_type = field->value;
    if (field->number == 24) model.whitespace_as_suffix = field->value != 0;
    if (field->number == 35) model.byte_fallback = field->value != 0;
    if (field->number == 42) model.eos_id = field->value;
  }
}

void parse_normalizer_spec(std::string_view message, ModelProto& model) {
  while (const auto field = take_field(message)) {
    if (field->number == 2) model.has_character_map |= !field->bytes.empty();
    if (field->number == 3) model.add_dummy_prefix = field->value != 0;
    if (field->number == 4) model.remove_extra_whitespaces = field->value != 0;
    if (field->number == 5) model.escape_whitespaces = field->value != 0;
  }
}

ModelProto parse_model(std::string_view message) {
  ModelProto model;
  ModelProto denormalizer;
  while (const auto field = take_field(message)) {
    if (field->number == 1) model.pieces.push_back(parse_piece(field->bytes));
    if (field->number == 2) parse_trainer_spec(field->bytes, model);
    if (field->number == 3) parse_normalizer_spec(field->bytes, model);
    if (field->number == 5) parse_normalizer_spec(field->bytes, denormalizer);
  }
  model.has_character_map |= denormalizer.has_character_map;
  return model;
}

Error unsupported_model(std::string_view feature) {
  return error("the SentencePiece model {}, which kbit does not implement", feature)
      .cure("use a model with one of the tokenizers that docs/text.md lists");
}

void require_plain_bpe(const ModelProto& model) {
  if (model.model_type == 1) throw unsupported_model("is of the type unigram");
  if (model.model_type != 2) throw unsupported_model("is of words or of characters");
  if (model.has_character_map) throw unsupported_model("has a character map");
  if (model.whitespace_as_suffix) throw unsupported_model("sets treat_whitespace_as_suffix");
  if (!model.escape_whitespaces) throw unsupported_model("turns escape_whitespaces off");
}

Vocabulary vocabulary_of(const std::vector<ModelProto::Piece>& pieces) {
  if (pieces.empty() || pieces.size() > Vocabulary::kMaxId) {
    throw error("there are {} pieces, where 1 to {} are expected", pieces.size(),
                Vocabulary::kMaxId)
        .cure("fetch the file again");
  }
  Vocabulary vocabulary(pieces.size());
  for (const ModelProto::Piece& piece : pieces) {
    const TokenId id = vocabulary.count();
    if (piece.text.empty() || utf8::find_invalid(piece.text) != std::string_view::npos ||
        std::isnan(piece.score) || !vocabulary.add(piece.text, id)) {
      throw error("piece {} is empty, repeated, not UTF-8 or without a score", id)
          .cure("fetch the file again");
    }
  }
  return vocabulary;
}

std::vector<Bpe::Merge> merges_of(const std::vector<ModelProto::Piece>& pieces,
                                  const Vocabulary& vocabulary) {
  using enum ModelProto::Type;
  std::vector<float> scores(pieces.size());
  std::ranges::transform(pieces, scores.begin(), &ModelProto::Piece::score);
  std::vector<Bpe::Merge> merges = merges_by_score(vocabulary, scores, [&](TokenId id) {
    return pieces[id].type == normal || pieces[id].type == unused;
  });
  for (const Bpe::Merge& merge : merges) {
    const ModelProto::Piece& piece = pieces[merge.joined];
    // SentencePiece would merge into an unused piece, and split it again at the end.
    if (piece.type == unused) {
      throw unsupported_model(fmt::format("merges into the unused piece '{}'", piece.text));
    }
  }
  return merges;
}

std::vector<Normalizer> space_normalizers(const ModelProto& model, PrependScheme prepend_scheme) {
  std::vector<Normalizer> steps;
  if (model.remove_extra_whitespaces) {
    steps.push_back(replace_normalizer(Pattern::regex(R"(\A +|(?<= ) +)"), ""));
  }
  steps.push_back(prepend_normalizer(kSpaceSymbol, prepend_scheme));
  steps.push_back(replace_normalizer(Pattern::literal(" "), kSpaceSymbol));
  if (model.remove_extra_whitespaces) {
    steps.push_back(replace_normalizer(Pattern::regex(R"((?<!▁)▁++\z)"), ""));
  }
  return steps;
}

}  // namespace

std::vector<Bpe::Merge> merges_by_score(const Vocabulary& vocabulary, std::span<const float> scores,
                                        const std::function<bool(TokenId)>& is_text) {
  std::vector<float> sorted(scores.begin(), scores.end());
  std::ranges::sort(sorted, std::greater<>());
  std::vector<Bpe::Merge> merges = all_merges(vocabulary);
  std::erase_if(merges, [&](const Bpe::Merge& merge) {
    return !is_text(merge.left) || !is_text(merge.right) || !is_text(merge.joined);
  });
  for (Bpe::Merge& merge : merges) {
    merge.rank = static_cast<std::int32_t>(
        std::ranges::lower_bound(sorted, scores[merge.joined], std::greater<>()) - sorted.begin());
  }
  return merges;
}

Pipeline read_sentencepiece(std::string_view content, PrependScheme prepend_scheme) {
  using enum ModelProto::Type;
  const ModelProto model = parse_model(content);
  Vocabulary vocabulary = vocabulary_of(model.pieces);
  require_plain_bpe(model);
  if (!model.add_dummy_prefix) prepend_scheme = PrependScheme::none;

  Pipeline pipeline{
      .normalizers = space_normalizers(model, prepend_scheme),
      .detokenizer_rules = {.replacements = {{Pattern::literal(kSpaceSymbol), " ", " "}},
                            .byte_fallback = model.byte_fallback,
                            .strip = " ",
                            .strip_count = prepend_scheme == PrependScheme::none ? 0U : 1U}};
  Bpe::Options options{.fuse_unknown = true, .byte_fallback = model.byte_fallback};
  for (TokenId id = 0; id < vocabulary.size(); ++id) {
    const ModelProto::Type type = model.pieces[id].type;
    if (type == unknown) options.unknown_id = id;
    if (type == unknown || type == control) pipeline.special_ids.push_back(id);
    if (type == user_defined) pipeline.whole_ids.push_back(id);
  }
  if (model.eos_id < model.pieces.size()) pipeline.eos_id = static_cast<TokenId>(model.eos_id);
  const std::vector<Bpe::Merge> merges = merges_of(model.pieces, vocabulary);
  pipeline.bpe = Bpe(std::move(vocabulary), merges, options);
  return pipeline;
}

}  // namespace kbit::text
