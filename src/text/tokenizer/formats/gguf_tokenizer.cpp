#include "text/tokenizer/formats/gguf_tokenizer.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "base/utf8.h"
#include "formats/gguf/reader.h"
#include "text/jinja/template.h"
#include "text/tokenizer/formats/sentencepiece.h"
#include "text/tokenizer/formats/tokenizer_json.h"

namespace kbit::text {
namespace {

constexpr std::string_view kModelKey = "tokenizer.ggml.model";
constexpr std::string_view kPreKey = "tokenizer.ggml.pre";
constexpr std::string_view kTokensKey = "tokenizer.ggml.tokens";
constexpr std::string_view kTemplateKey = "tokenizer.chat_template";

// The values of `tokenizer.ggml.model`.
constexpr std::string_view kByteLevelModel = "gpt2";
constexpr std::string_view kSentencePieceModel = "llama";
constexpr std::string_view kGemma4Model = "gemma4";

constexpr const char* kUseOriginal =
    "use the model's safetensors checkpoint, which has its tokenizer";
constexpr std::string_view kSampleAnswer = "0123456789";

Error damaged_key(const gguf::Keys& keys, std::string_view key, std::string_view problem) {
  return keys.bad_value(key, problem).cure("{}", gguf::kConvertAgain);
}

/// Reads an array that has an item for each of `count` tokens.
template <class T>
std::vector<T> per_token(const gguf::Keys& keys, std::string_view key, size_t count, T fallback) {
  if (!keys.has(key)) return std::vector<T>(count, fallback);
  auto items = keys.get<std::vector<T>>(key);
  if (items.size() < count)
    throw damaged_key(keys, key, fmt::format("has {} items for {} tokens", items.size(), count));
  items.resize(count);
  return items;
}

Json step_sequence(const char* key, const Json& steps) {
  return {{"type", "Sequence"}, {key, steps}};
}

Json replace_step(const char* old, const char* replacement) {
  return {{"type", "Replace"}, {"pattern", {{"String", old}}}, {"content", replacement}};
}

}  // namespace

std::optional<GgufTokenizer> GgufTokenizer::of(const Repository& repository) {
  if (!repository.is_gguf() || !repository.gguf().keys().has(kTokensKey)) return std::nullopt;
  return GgufTokenizer(repository.gguf().keys());
}

GgufTokenizer::GgufTokenizer(const gguf::Keys& keys)
    : keys_(&keys), model_(keys.get<std::string_view>(kModelKey)) {
  using enum GgufTokenType;
  if (const std::int64_t count = keys.length(kTokensKey);
      count == 0 || count > Vocabulary::kMaxId) {
    throw damaged_key(keys, kTokensKey,
                      fmt::format("has {} items, not 1 to {}", count, Vocabulary::kMaxId));
  }
  tokens_ = keys.get<std::vector<std::string_view>>(kTokensKey);
  types_.reserve(tokens_.size());
  for (const auto type : per_token<std::int64_t>(keys, "tokenizer.ggml.token_type", tokens_.size(),
                                                 static_cast<int>(normal))) {
    const std::string_view token = tokens_[types_.size()];
    if (utf8::find_invalid(token) != std::string_view::npos)
      throw damaged_key(keys, kTokensKey, fmt::format("has invalid UTF-8 at {}", types_.size()));
    types_.push_back(token.empty() ? unused : static_cast<GgufTokenType>(type));
  }
  // Converters have left some of these as ordinary tokens.
  for (const char* name : {"bos", "eos", "eot", "eom"}) {
    if (const std::optional<TokenId> id = named_id(name)) types_[*id] = control;
  }
}

std::optional<TokenId> GgufTokenizer::named_id(std::string_view name) const {
  std::int64_t fallback = -1;
  if (model_ == kSentencePieceModel)
    fallback = name == "unknown" ? 0 : name == "bos" ? 1 : name == "eos" ? 2 : -1;
  const std::int64_t id =
      keys_->find<std::int64_t>(fmt::format("tokenizer.ggml.{}_token_id", name)).value_or(fallback);
  // Some files have an id of 2^32 - 1 for a token that the model lacks.
  if (id < 0 || id >= std::ssize(tokens_) || tokens_[id].empty()) return std::nullopt;
  return static_cast<TokenId>(id);
}

bool GgufTokenizer::is_special(TokenId id) const {
  using enum GgufTokenType;
  if (types_[id] != user_defined) return types_[id] == control || types_[id] == unknown;
  return tokens_[id] == "<|tool_response>" ||
         std::ranges::count(kGgufVisibleMarkers, tokens_[id]) > 0;
}

bool GgufTokenizer::adds_bos() const {
  if (!named_id("bos")) return false;
  // Early files of Gemma 4 deny it, and llama.cpp overrules them.
  if (model_ == kGemma4Model) return true;
  const GgufPreTokenizer* pre = find_pre_tokenizer();
  return keys_->find<bool>("tokenizer.ggml.add_bos_token")
      .value_or(pre != nullptr ? pre->adds_bos : model_ == kSentencePieceModel);
}

const GgufPreTokenizer* GgufTokenizer::find_pre_tokenizer() const {
  if (model_ != kByteLevelModel) return nullptr;
  std::string_view name = keys_->find<std::string_view>(kPreKey).value_or("default");
  // Files from before the key existed can be told by an architecture that has one tokenizer.
  const auto architecture = keys_->find<std::string_view>("general.architecture");
  if (name == "default" && architecture == "gpt2") name = "gpt-2";
  if (name == "default" && architecture == "qwen2") name = "qwen2";
  for (const GgufPreTokenizer& pre : gguf_pre_tokenizers()) {
    if (std::ranges::count(pre.names, name) > 0) return &pre;
  }
  return nullptr;
}

Vocabulary GgufTokenizer::read_vocabulary() const {
  // The unused tokens at the end only pad the vocabulary to the embedding's size.
  size_t count = tokens_.size();
  while (count > 0 && types_[count - 1] == GgufTokenType::unused) --count;
  Vocabulary vocabulary(count);
  for (TokenId id = 0; std::cmp_less(id, count); ++id) {
    if (tokens_[id].empty() || vocabulary.add(tokens_[id], id)) continue;
    throw damaged_key(*keys_, kTokensKey, fmt::format("has '{:.200}' twice", tokens_[id]));
  }
  return vocabulary;
}

std::vector<Bpe::Merge> GgufTokenizer::listed_merges(const Vocabulary& vocabulary) const {
  constexpr std::string_view kKey = "tokenizer.ggml.merges";
  const auto pairs = keys_->get<std::vector<std::string_view>>(kKey);
  std::vector<Bpe::Merge> merges;
  merges.reserve(pairs.size());
  std::string joined;
  for (const std::string_view pair : pairs) {
    const size_t space = pair.find(' ', 1);
    if (space == std::string_view::npos)
      throw damaged_key(*keys_, kKey, fmt::format("has '{:.200}', which is not a pair", pair));
    const std::string_view left = pair.substr(0, space);
    const std::string_view right = pair.substr(space + 1);
    const auto id_of = [&](std::string_view token) { return vocabulary.id_of(token).value_or(-1); };
    const Bpe::Merge merge{id_of(left), id_of(right), id_of(joined.assign(left).append(right)),
                           static_cast<std::int32_t>(merges.size())};
    // Converters respell added tokens, which are matched before any merge.
    if (std::min({merge.left, merge.right, merge.joined}) >= 0) merges.push_back(merge);
  }
  return merges;
}

std::vector<Bpe::Merge> GgufTokenizer::scored_merges(const Vocabulary& vocabulary) const {
  constexpr std::string_view kKey = "tokenizer.ggml.scores";
  std::vector<float> scores = per_token<float>(*keys_, kKey, vocabulary.size(), 0);
  if (std::ranges::any_of(scores, [](float score) { return std::isnan(score); }))
    throw damaged_key(*keys_, kKey, "has a NaN");
  // A file that was made without tokenizer.model has one score for all. The ids are in the order of
  // the lost scores.
  if (std::ranges::adjacent_find(scores, std::not_equal_to()) == scores.end()) {
    for (size_t id = 0; id < scores.size(); ++id) scores[id] = -static_cast<float>(id);
  }
  return merges_by_score(vocabulary, scores,
                         [&](TokenId id) { return types_[id] == GgufTokenType::normal; });
}

Bpe GgufTokenizer::read_bpe() const {
  Vocabulary vocabulary = read_vocabulary();
  const std::vector<Bpe::Merge> merges =
      model_ == kSentencePieceModel ? scored_merges(vocabulary) : listed_merges(vocabulary);
  if (const GgufPreTokenizer* pre = find_pre_tokenizer())
    return {std::move(vocabulary), merges, {.ignore_merges = pre->ignore_merges}};
  std::optional<TokenId> unknown_id = named_id("unknown");
  if (unknown_id >= vocabulary.size()) unknown_id.reset();
  return {std::move(vocabulary),
          merges,
          {.unknown_id = unknown_id, .fuse_unknown = true, .byte_fallback = true}};
}

Json GgufTokenizer::byte_level_steps() const {
  const GgufPreTokenizer* pre = find_pre_tokenizer();
  if (pre == nullptr) {
    const std::string_view name = keys_->find<std::string_view>(kPreKey).value_or("default");
    if (name == "default")
      throw damaged_key(*keys_, kPreKey, "does not say how the tokenizer splits text");
    throw keys_->bad_value(kPreKey, fmt::format("is '{:.200}', which kbit does not know", name))
        .cure("{}", kUseOriginal);
  }
  const Json bytes{{"type", "ByteLevel"},
                   {"add_prefix_space", false},
                   {"trim_offsets", false},
                   {"use_regex", false}};
  Json splits = Json::array();
  for (const std::string& pattern : pre->patterns) {
    splits.push_back({{"type", "Split"},
                      {"pattern", {{"Regex", pattern}}},
                      {"behavior", "Isolated"},
                      {"invert", false}});
  }
  splits.push_back(bytes);
  const bool has_nfc = keys_->find<bool>("tokenizer.ggml.normalizer.nfc").value_or(pre->has_nfc);
  return {{"normalizer", has_nfc ? Json{{"type", "NFC"}} : Json()},
          {"pre_tokenizer", step_sequence("pretokenizers", splits)},
          {"decoder", bytes}};
}

Json GgufTokenizer::sentencepiece_steps() const {
  const bool adds_space =
      keys_->find<bool>("tokenizer.ggml.add_space_prefix").value_or(model_ == kSentencePieceModel);
  const std::string_view scheme =
      keys_->find<std::string_view>("tokenizer.ggml.metaspace.prepend_scheme").value_or("always");
  const bool prepends_all = adds_space && scheme == "always";
  const bool prepends_first = adds_space && scheme == "first";

  Json normalizers = Json::array();
  if (keys_->find<bool>("tokenizer.ggml.normalizer.nfc") == true)
    normalizers.push_back({{"type", "NFC"}});
  if (prepends_all) normalizers.push_back({{"type", "Prepend"}, {"prepend", "▁"}});
  normalizers.push_back(replace_step(" ", "▁"));
  const Json metaspace{
      {"type", "Metaspace"}, {"replacement", "▁"}, {"prepend_scheme", "first"}, {"split", false}};
  Json decoders{replace_step("▁", " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}};
  if (prepends_all || prepends_first)
    decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  return {{"normalizer", step_sequence("normalizers", normalizers)},
          {"pre_tokenizer", prepends_first ? metaspace : Json()},
          {"decoder", step_sequence("decoders", decoders)}};
}

Json GgufTokenizer::post_processor() const {
  const bool adds_eos = keys_->find<bool>("tokenizer.ggml.add_eos_token") == true;
  Json special_tokens = Json::object();
  const auto frame = [&](Json items, const char* text, int type_id) {
    const auto add = [&](std::optional<TokenId> id) {
      if (!id) return;
      const std::string token(tokens_[*id]);
      items.push_back({{"SpecialToken", {{"id", token}, {"type_id", type_id}}}});
      special_tokens[token] = {
          {"id", token}, {"ids", Json::array({*id})}, {"tokens", Json::array({token})}};
    };
    if (adds_bos()) add(named_id("bos"));
    items.push_back({{"Sequence", {{"id", text}, {"type_id", type_id}}}});
    if (adds_eos) add(named_id("eos"));
    return items;
  };
  const Json single = frame(Json::array(), "A", 0);
  const Json pair = frame(single, "B", 1);
  return {{"type", "TemplateProcessing"},
          {"single", single},
          {"pair", pair},
          {"special_tokens", special_tokens}};
}

Json GgufTokenizer::steps() const {
  if (model_ != kByteLevelModel && model_ != kSentencePieceModel && model_ != kGemma4Model) {
    throw keys_
        ->bad_value(kModelKey, fmt::format("is '{:.200}', and kbit reads {}, {} and {}", model_,
                                           kByteLevelModel, kSentencePieceModel, kGemma4Model))
        .cure("{}", kUseOriginal);
  }
  for (const char* key :
       {"tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"}) {
    if (keys_->find<bool>(key) == true)
      throw keys_->bad_value(key, "is set, which kbit does not implement").cure("{}", kUseOriginal);
  }
  Json all = model_ == kByteLevelModel ? byte_level_steps() : sentencepiece_steps();
  all["post_processor"] = post_processor();
  return all;
}

Pipeline GgufTokenizer::pipeline() const {
  Pipeline result = read_tokenizer_steps(steps().dump());
  result.bpe = read_bpe();
  const std::string name = ascii_lower(keys_->find<std::string_view>("general.name").value_or(""));
  const bool is_phi3 = std::ranges::any_of(
      kGgufPhi3Marks, [&](std::string_view mark) { return name.find(mark) != std::string::npos; });
  for (TokenId id = 0; id < std::ssize(tokens_); ++id) {
    if (!is_special(id) && types_[id] != GgufTokenType::user_defined) continue;
    const std::string_view token = tokens_[id];
    const bool strips = is_phi3 && token != "<unk>" && token != "<s>" && token != "<|endoftext|>";
    result.added_tokens.put(
        {.content = std::string(token), .special = is_special(id), .rstrip = strips}, id);
  }
  result.eos_id = named_id("eos");
  result.stop_ids = stop_ids();
  return result;
}

std::string GgufTokenizer::tokenizer_json() const {
  return format_tokenizer_json(steps(), pipeline());
}

std::map<std::string, std::string> GgufTokenizer::named_tokens() const {
  std::map<std::string, std::string> named;
  for (const auto& [own, usual] : {std::pair("bos", "bos_token"),
                                   {"eos", "eos_token"},
                                   {"unknown", "unk_token"},
                                   {"padding", "pad_token"}}) {
    const std::optional<TokenId> id = named_id(own);
    if (id && is_special(*id)) named[usual] = tokens_[*id];
  }
  return named;
}

std::vector<TokenId> GgufTokenizer::stop_ids() const {
  std::vector<TokenId> ids;
  const auto add = [&](std::optional<std::int64_t> id) {
    if (id && *id >= 0 && *id < std::ssize(tokens_) && std::ranges::count(ids, *id) == 0)
      ids.push_back(static_cast<TokenId>(*id));
  };
  for (const char* name : {"eos", "eot", "eom"}) add(named_id(name));
  // kbit and Ollama write the whole list.
  if (const auto all = keys_->find<std::vector<std::int64_t>>("tokenizer.ggml.eos_token_ids")) {
    constexpr size_t kMaxStopIds = 1000;
    if (all->size() > kMaxStopIds)
      throw damaged_key(*keys_, "tokenizer.ggml.eos_token_ids", "has too many items");
    std::ranges::for_each(*all, add);
    return ids;
  }
  add(end_of_turn());
  // In gpt-oss, <|end|> ends one message of an answer, and <|return|> the answer.
  const bool has_return = std::ranges::count(tokens_, "<|return|>") > 0;
  for (TokenId id = 0; id < std::ssize(tokens_); ++id) {
    if (!is_special(id) || (has_return && tokens_[id] == "<|end|>")) continue;
    if (std::ranges::count(kGgufKnownEnds, tokens_[id]) > 0 ||
        std::ranges::count(kGgufOtherEnds, tokens_[id]) > 0)
      add(id);
  }
  return ids;
}

std::optional<std::string> GgufTokenizer::render_sample(std::string_view source) const {
  if (utf8::find_invalid(source) != std::string_view::npos) return std::nullopt;
  const Json messages = Json::array(
      {{{"role", "user"}, {"content", "Hi"}}, {{"role", "assistant"}, {"content", kSampleAnswer}}});
  try {
    return jinja::Template(std::string(source))
        .render(Json(named_tokens()), {{"messages", messages}, {"add_generation_prompt", false}})
        .text;
  } catch (const Error&) {
    // The error is reported if the template is used.
    return std::nullopt;
  }
}

std::optional<TokenId> GgufTokenizer::end_of_turn() const {
  const std::string chat =
      render_sample(keys_->find<std::string_view>(kTemplateKey).value_or("")).value_or("");
  const size_t answer = chat.rfind(kSampleAnswer);
  if (answer == std::string::npos) return std::nullopt;
  const std::string_view rest = trim(std::string_view(chat).substr(answer + kSampleAnswer.size()));
  std::optional<TokenId> longest;
  for (TokenId id = 0; id < std::ssize(tokens_); ++id) {
    const bool is_added = is_special(id) || types_[id] == GgufTokenType::user_defined;
    if (!is_added || !rest.starts_with(tokens_[id])) continue;
    if (!longest || tokens_[id].size() > tokens_[*longest].size()) longest = id;
  }
  return longest;
}

std::map<std::string, std::string> GgufTokenizer::chat_templates() const {
  std::map<std::string, std::string> sources;
  const std::string prefix = fmt::format("{}.", kTemplateKey);
  for (const std::string_view key : keys_->starting_with(prefix))
    sources[std::string(key.substr(prefix.size()))] = keys_->get<std::string_view>(key);
  if (const auto source = keys_->find<std::string_view>(kTemplateKey); source && !source->empty())
    sources["default"] = *source;
  if (!adds_bos()) return sources;
  for (auto& [name, source] : sources) {
    if (name != "default" && name != "tool_use") continue;
    const std::string chat = render_sample(source).value_or("");
    if (chat.find(kSampleAnswer) != std::string::npos &&
        !trim(chat).starts_with(tokens_[*named_id("bos")])) {
      // The comment absorbs the line break, so that the template still starts on a new line.
      source.insert(0, "{{ bos_token }}{# #}\n");
    }
  }
  return sources;
}

}  // namespace kbit::text
