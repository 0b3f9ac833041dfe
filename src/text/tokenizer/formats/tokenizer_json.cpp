#include "text/tokenizer/formats/tokenizer_json.h"

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/formats/json_field.h"

namespace kbit::text {
namespace {

/// Returns the steps of a component in order, with each `Sequence` replaced by its list at `key`.
std::vector<Field> steps_of(const std::optional<Field>& component, std::string_view key) {
  if (!component) return {};
  if ((*component)["type"].string() != "Sequence") return {*component};
  // Each pre-tokenizer calls the next, so their number is a depth of recursion.
  constexpr size_t kMaxSteps = 200;
  std::vector<Field> steps;
  for (const Field& item : (*component)[key].items()) {
    for (Field& step : steps_of(item, key)) steps.push_back(std::move(step));
    if (steps.size() > kMaxSteps) {
      throw Field::malformed(
          fmt::format("{} has more than {} steps", component->path(), kMaxSteps));
    }
  }
  return steps;
}

Pattern read_pattern(const Field& pattern) {
  if (const std::optional<Field> text = pattern.find("String")) {
    return Pattern::literal(text->string());
  }
  return Pattern::regex(pattern["Regex"].string());
}

Normalizer read_normalizer(const Field& step) {
  const std::string type = step["type"].string();
  if (type == "Prepend") return prepend_normalizer(step["prepend"].string());
  if (type == "Replace") {
    return replace_normalizer(read_pattern(step["pattern"]), step["content"].string());
  }
  using enum NormalForm;
  return unicode_normalizer(step["type"].choice<NormalForm>(
      {{"NFC", nfc}, {"NFD", nfd}, {"NFKC", nfkc}, {"NFKD", nfkd}}));
}

PrependScheme read_prepend_scheme(const Field& metaspace) {
  using enum PrependScheme;
  if (const std::optional<Field> scheme = metaspace.find("prepend_scheme")) {
    return scheme->choice<PrependScheme>({{"always", all}, {"first", first}, {"never", none}});
  }
  return metaspace.flag("add_prefix_space", true) ? all : none;
}

void read_pre_tokenizer(const Field& step, std::vector<PreTokenizer>& steps) {
  using enum Delimiter;
  const std::string type = step["type"].string();
  if (type == "Split") {
    const auto delimiter =
        step["behavior"].choice<Delimiter>({{"Removed", removed},
                                            {"Isolated", isolated},
                                            {"MergedWithPrevious", merged_with_previous},
                                            {"MergedWithNext", merged_with_next},
                                            {"Contiguous", contiguous}});
    steps.push_back(
        split_pre_tokenizer(read_pattern(step["pattern"]), delimiter, step.flag("invert")));
  } else if (type == "Digits") {
    steps.push_back(split_pre_tokenizer(Pattern::characters(is_number),
                                        step.flag("individual_digits") ? isolated : contiguous));
  } else if (type == "ByteLevel") {
    if (step.flag("add_prefix_space"))
      steps.push_back(prefix_pre_tokenizer(" ", PrependScheme::all));
    if (step.flag("use_regex", true)) {
      steps.push_back(split_pre_tokenizer(Pattern::regex(kByteLevelPattern), isolated));
    }
    steps.push_back(byte_level_pre_tokenizer());
  } else if (type == "Metaspace") {
    const std::string space = step["replacement"].string();
    steps.push_back(space_pre_tokenizer(space));
    steps.push_back(prefix_pre_tokenizer(space, read_prepend_scheme(step)));
    if (step.flag("split", true)) {
      steps.push_back(split_pre_tokenizer(Pattern::literal(space), merged_with_next));
    }
  } else {
    throw step["type"].unsupported();
  }
}

Vocabulary read_vocabulary(const Field& vocab) {
  const dom::object entries = vocab.object();
  Vocabulary vocabulary(entries.size());
  for (const auto [token, value] : entries) {
    std::uint64_t id = 0;
    if (value.get(id) != simdjson::SUCCESS || id > Vocabulary::kMaxId) {
      throw Field::malformed(fmt::format("{} gives '{}' the id {}, where 0 to {} is expected",
                                         vocab.path(), token, simdjson::minify(value),
                                         Vocabulary::kMaxId));
    }
    if (!vocabulary.add(token, static_cast<TokenId>(id))) {
      throw Field::malformed(
          fmt::format("{} has the token '{}' or the id {} twice", vocab.path(), token, id));
    }
  }
  return vocabulary;
}

/// Reads "a b", or ["a", "b"].
bool read_pair(dom::element merge, std::string_view& left, std::string_view& right) {
  if (dom::array pair; merge.get(pair) == simdjson::SUCCESS) {
    return pair.size() == 2 && pair.at(0).get(left) == simdjson::SUCCESS &&
           pair.at(1).get(right) == simdjson::SUCCESS;
  }
  std::string_view line;
  if (merge.get(line) != simdjson::SUCCESS) return false;
  const size_t space = line.find(' ');
  if (space == std::string_view::npos) return false;
  left = line.substr(0, space);
  right = line.substr(space + 1);
  return true;
}

std::vector<Bpe::Merge> read_merges(const Field& list, const Vocabulary& vocabulary) {
  std::vector<Bpe::Merge> merges;
  merges.reserve(list.array().size());
  const auto id_of = [&](std::string_view token) {
    if (const std::optional<TokenId> id = vocabulary.id_of(token)) return *id;
    throw Field::malformed(
        fmt::format("{}[{}] needs the token '{}', which is not in the vocabulary", list.path(),
                    merges.size(), token));
  };
  std::string joined;
  for (const dom::element merge : list.array()) {
    std::string_view left;
    std::string_view right;
    if (!read_pair(merge, left, right)) {
      throw Field::malformed(
          fmt::format("{}[{}] is not a pair of tokens", list.path(), merges.size()));
    }
    joined.assign(left).append(right);
    merges.push_back(
        {id_of(left), id_of(right), id_of(joined), static_cast<std::int32_t>(merges.size())});
  }
  return merges;
}

Bpe read_model(const Field& model) {
  // The oldest files, such as GPT-2's, name no type.
  if (const auto type = model.find("type"); type && type->string() != "BPE") {
    throw type->unsupported();
  }
  if (const auto dropout = model.find("dropout"); dropout && dropout->number() != 0) {
    throw dropout->unsupported();
  }
  for (const std::string_view key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (const auto affix = model.find(key); affix && !affix->string().empty()) {
      throw affix->unsupported();
    }
  }
  Vocabulary vocabulary = read_vocabulary(model["vocab"]);
  const std::vector<Bpe::Merge> merges = read_merges(model["merges"], vocabulary);
  Bpe::Options options{.fuse_unknown = model.flag("fuse_unk"),
                       .byte_fallback = model.flag("byte_fallback"),
                       .ignore_merges = model.flag("ignore_merges")};
  if (const std::optional<Field> unknown = model.find("unk_token")) {
    options.unknown_id = vocabulary.id_of(unknown->string());
    if (!options.unknown_id) {
      throw Field::malformed(fmt::format("{} is '{}', which is not in the vocabulary",
                                         unknown->path(), unknown->string()));
    }
  }
  return {std::move(vocabulary), merges, options};
}

void read_added_tokens(const Field& list, Pipeline& pipeline) {
  bool warned = false;
  for (const Field& item : list.items()) {
    const bool special = item.flag("special");
    const AddedToken token{.content = item["content"].string(),
                           .special = special,
                           .normalized = item.flag("normalized", !special),
                           .single_word = item.flag("single_word"),
                           .lstrip = item.flag("lstrip"),
                           .rstrip = item.flag("rstrip")};
    if (token.content.empty()) throw Field::malformed(item.path() + ".content is empty");
    const TokenId id = pipeline.added_tokens.add(token, pipeline.bpe.vocabulary());
    if (std::cmp_not_equal(id, item["id"].count()) && !std::exchange(warned, true)) {
      log::warning("tokenizer.json lists '{}' as id {}, but it gets id {}, as in transformers",
                   token.content, item["id"].count(), id);
    }
  }
}

void read_post_processor(const Field& step, Pipeline& pipeline) {
  const std::string type = step["type"].string();
  if (type == "ByteLevel") return;  // It only adjusts offsets.
  if (type != "TemplateProcessing") throw step["type"].unsupported();

  std::vector<TokenId> before;
  int texts = 0;
  for (const Field& item : step["single"].items()) {
    if (item.find("Sequence")) {
      ++texts;
      continue;
    }
    const Field token = step["special_tokens"][item["SpecialToken"]["id"].string()];
    for (const Field& id : token["ids"].items()) {
      if (id.count() > Vocabulary::kMaxId) throw id.unsupported();
      (texts == 0 ? before : pipeline.end_ids).push_back(static_cast<TokenId>(id.count()));
    }
    constexpr size_t kMaxIds = 1000;
    if (before.size() + pipeline.start_ids.size() + pipeline.end_ids.size() > kMaxIds) {
      throw Field::malformed(fmt::format("{} adds more than {} tokens", step.path(), kMaxIds));
    }
  }
  if (texts != 1) throw step["single"].unsupported();
  pipeline.start_ids.insert(pipeline.start_ids.begin(), before.begin(), before.end());
}

DetokenizerRules read_decoder(const std::optional<Field>& decoder) {
  if (!decoder) return {.separator = " "};
  // The steps must come in this order, which is the one that DetokenizerRules can express.
  enum class Stage { spellings, bytes, fused, stripped };
  using enum Stage;
  Stage stage = spellings;
  DetokenizerRules rules;
  for (const Field& step : steps_of(decoder, "decoders")) {
    const auto advance = [&](Stage earliest, Stage latest, Stage next) {
      if (stage < earliest || stage > latest) throw step["type"].unsupported(" at that place");
      stage = next;
    };
    const std::string type = step["type"].string();
    if (type == "Replace") {
      advance(spellings, spellings, spellings);
      const std::string text = step["content"].string();
      rules.replacements.push_back({read_pattern(step["pattern"]), text, text});
    } else if (type == "Metaspace") {
      advance(spellings, spellings, spellings);
      rules.replacements.push_back({Pattern::literal(step["replacement"].string()), " ",
                                    read_prepend_scheme(step) == PrependScheme::none ? " " : ""});
    } else if (type == "ByteLevel") {
      advance(spellings, spellings, fused);
      rules.byte_level = true;
    } else if (type == "ByteFallback") {
      advance(spellings, spellings, bytes);
      rules.byte_fallback = true;
    } else if (type == "Fuse") {
      advance(spellings, fused, fused);
    } else if (type == "Strip") {
      advance(fused, fused, stripped);
      if (step["stop"].count() != 0) throw step["stop"].unsupported();
      rules.strip = step["content"].string();
      rules.strip_count = step["start"].count();
    } else {
      throw step["type"].unsupported();
    }
  }
  return rules;
}

/// Returns the worst-case factor by which a step can lengthen a text.
double growth_of(const Field& step) {
  const auto bytes = [](const Field& text) { return static_cast<double>(text.string().size()); };
  const std::string type = step["type"].string();
  if (type == "Replace") {
    const std::optional<Field> old = step["pattern"].find("String");
    if (old && bytes(*old) > 0) return std::max(1.0, bytes(step["content"]) / bytes(*old));
    return 1 + bytes(step["content"]);
  }
  if (type == "Prepend") return 1 + bytes(step["prepend"]);
  if (type == "Metaspace") return 1 + bytes(step["replacement"]);
  if (type == "ByteLevel") return 2;
  if (type == "NFC" || type == "NFD") return 3;
  return type == "NFKC" || type == "NFKD" ? 11 : 1;
}

/// Growth multiplies, so a few dozen steps could make one letter fill any memory.
void require_bounded_growth(std::initializer_list<std::span<const Field>> components) {
  constexpr int kMaxGrowth = 100'000;
  double growth = 1;
  for (const std::span<const Field> steps : components) {
    for (const Field& step : steps) {
      growth *= growth_of(step);
      if (growth <= kMaxGrowth) continue;
      throw Field::malformed(fmt::format("the steps up to {} can make a text over {} times longer",
                                         step.path(), kMaxGrowth));
    }
  }
}

// `truncation` and `padding` are left unread: transformers overrides them in every call too.
Pipeline read_pipeline(const Field& root, Bpe bpe) {
  Pipeline pipeline{.bpe = std::move(bpe)};
  if (const auto list = root.find("added_tokens")) read_added_tokens(*list, pipeline);
  const std::vector<Field> normalizers = steps_of(root.find("normalizer"), "normalizers");
  for (const Field& step : normalizers) pipeline.normalizers.push_back(read_normalizer(step));
  const std::vector<Field> pre_tokenizers = steps_of(root.find("pre_tokenizer"), "pretokenizers");
  for (const Field& step : pre_tokenizers) read_pre_tokenizer(step, pipeline.pre_tokenizers);
  for (const Field& step : steps_of(root.find("post_processor"), "processors")) {
    read_post_processor(step, pipeline);
  }
  pipeline.detokenizer_rules = read_decoder(root.find("decoder"));
  require_bounded_growth({normalizers, pre_tokenizers});
  require_bounded_growth({steps_of(root.find("decoder"), "decoders")});
  return pipeline;
}

/// Writes text directly, since a Json value of the vocabulary would take 30 times the memory.
std::string format_model(const Bpe& bpe) {
  const Vocabulary& vocabulary = bpe.vocabulary();
  const Bpe::Options& options = bpe.options();
  std::vector<std::string> quoted(vocabulary.size());
  std::string tokens;
  for (TokenId id = 0; id < vocabulary.size(); ++id) {
    if (vocabulary.spelling(id).empty()) continue;
    quoted[id] = Json(vocabulary.spelling(id)).dump();
    tokens += fmt::format("{}\n{}:{}", tokens.empty() ? "" : ",", quoted[id], id);
  }
  // Among equal ranks the leftmost pair merges first, so a token grows before a new one starts. A
  // list has no equal ranks, and gets that effect by putting longer tokens first.
  std::vector<Bpe::Merge> merges = bpe.merges();
  std::ranges::sort(merges, {}, [&](const Bpe::Merge& merge) {
    return std::tuple(merge.rank, -std::ssize(vocabulary.spelling(merge.left)),
                      -std::ssize(vocabulary.spelling(merge.right)), merge.left, merge.right);
  });
  std::string pairs;
  for (const Bpe::Merge& merge : merges) {
    pairs += fmt::format("{}\n[{},{}]", pairs.empty() ? "" : ",", quoted[merge.left],
                         quoted[merge.right]);
  }
  return fmt::format(R"({{"type":"BPE","unk_token":{},"fuse_unk":{},"byte_fallback":{},)"
                     R"("ignore_merges":{},"vocab":{{{}}},"merges":[{}]}})",
                     options.unknown_id ? quoted[*options.unknown_id] : "null",
                     options.fuse_unknown, options.byte_fallback, options.ignore_merges, tokens,
                     pairs);
}

}  // namespace

Pipeline read_tokenizer_json(std::string_view json) {
  dom::parser parser;
  const Field root = parse_root(parser, json);
  return read_pipeline(root, read_model(root["model"]));
}

Pipeline read_tokenizer_steps(std::string_view json) {
  dom::parser parser;
  return read_pipeline(parse_root(parser, json), {});
}

std::string format_tokenizer_json(Json steps, const Pipeline& pipeline) {
  steps["version"] = "1.0";
  Json& added = steps["added_tokens"] = Json::array();
  for (const auto& [id, token] : pipeline.added_tokens.by_id()) {
    added.push_back({{"id", id},
                     {"content", token.content},
                     {"single_word", token.single_word},
                     {"lstrip", token.lstrip},
                     {"rstrip", token.rstrip},
                     {"normalized", token.normalized},
                     {"special", token.special}});
  }
  std::string text = steps.dump();
  text.back() = ',';
  return fmt::format("{}\n\"model\":{}}}\n", text, format_model(pipeline.bpe));
}

Vocabulary read_vocab_json(std::string_view json) {
  dom::parser parser;
  return read_vocabulary(parse_root(parser, json));
}

}  // namespace kbit::text
