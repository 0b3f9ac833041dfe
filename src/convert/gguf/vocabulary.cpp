#include "convert/gguf/vocabulary.h"

#include <algorithm>
#include <array>
#include <unordered_set>

#include <fmt/format.h>

#include "base/error.h"
#include "base/strings.h"
#include "convert/gguf/pre_tokenizers.h"
#include "text/tokenizer/formats/gguf_conventions.h"

namespace kbit {
namespace {

using text::GgufTokenType;

constexpr std::string_view kVisibleSpace = "▁";
/// The score of a token that no BPE merge produces.
constexpr float kMinScore = -1e9F;

bool is_byte_token(std::string_view token) {
  return token.size() == 6 && token.starts_with("<0x") && token.ends_with('>');
}

/// Whether `text` gets a space before it.
bool gains_space(const text::Tokenizer& tokenizer, const std::string& text) {
  return std::ranges::any_of(tokenizer.encode(text, false), [&](TokenId id) {
    return !tokenizer.is_special(id) && tokenizer.spelling(id).starts_with(kVisibleSpace);
  });
}

/// Whether a letter right after the token stays without a space. This is false for a token that
/// is not recognized there, such as one that must be a whole word or follow another token.
bool lacks_space_after(const text::Tokenizer& tokenizer, TokenId added) {
  const std::vector<TokenId> ids =
      tokenizer.encode(fmt::format("{}a", tokenizer.spelling(added)), false);
  const auto found = std::ranges::find(ids, added);
  return found != ids.end() && std::none_of(found, ids.end(), [&](TokenId id) {
           return id != added && tokenizer.spelling(id).starts_with(kVisibleSpace);
         });
}

/// Whether the normalizers do more than compose characters, make spaces visible and put one first.
bool rewrites_text(const text::Pipeline& pipeline) {
  std::string probe = "  é ﬁ Ａ ½\u00a0“a”\t\r\n\n  ";
  for (char letter = '!'; letter <= '~'; ++letter) probe += letter;
  probe += "  ";
  std::string seen = text::normalize(pipeline.normalizers, {probe}).text;
  if (pipeline.detokenizer_rules.byte_level) return seen != probe;
  seen = replace_all(seen, kVisibleSpace, " ");
  return seen != probe && seen != " " + probe;
}

}  // namespace

GgufVocabulary::GgufVocabulary(const text::Tokenizer& tokenizer, int rows,
                               std::span<const TokenId> chat_ids, std::optional<TokenId> bos,
                               bool prefers_merges)
    : tokenizer_(tokenizer),
      pipeline_(tokenizer.pipeline()),
      merges_(pipeline_.bpe.merges()),
      bos_(bos) {
  const std::string_view cure =
      "`kbit merge` writes a checkpoint that keeps the tokenizer as it is";
  if (pipeline_.detokenizer_rules.byte_level) {
    model_ = "gpt2";
    pre_tokenizer_ = pre_tokenizer_name(pipeline_).value_or("");
    if (pre_tokenizer_.empty()) {
      throw error(
          "the tokenizer splits text in a way that kbit knows no llama.cpp name for, so the "
          "export would get other tokens")
          .cure("{}", cure);
    }
  } else if (!pipeline_.bpe.options().byte_fallback) {
    throw error("the tokenizer has no tokens for bytes, which llama.cpp needs").cure("{}", cure);
  }
  if (rewrites_text(pipeline_)) {
    warnings.push_back(fmt::format(
        "the tokenizer's normalizer rewrites text and llama.cpp does not, so some prompts get "
        "other tokens there; {}",
        cure));
  }
  list_tokens(rows);
  choose_bos(chat_ids);
  writes_merges_ = prefers_merges || !pre_tokenizer_.empty();
  if (prefers_merges && pre_tokenizer_.empty()) choose_gemma4_model(chat_ids);
}

void GgufVocabulary::list_tokens(int rows) {
  using enum GgufTokenType;
  // SentencePiece merges into the token of the highest score.
  scores_.assign(rows, kMinScore);
  std::erase_if(merges_, [&](const text::Bpe::Merge& merge) {
    return std::max({merge.left, merge.right, merge.joined}) >= rows;
  });
  for (const text::Bpe::Merge& merge : merges_)
    scores_[merge.joined] = std::max(scores_[merge.joined], -static_cast<float>(merge.rank));

  const bool is_sentencepiece = pre_tokenizer_.empty();
  const auto& added = pipeline_.added_tokens.by_id();
  const std::unordered_set<TokenId> whole(pipeline_.whole_ids.begin(), pipeline_.whole_ids.end());
  std::unordered_set<std::string> taken;
  for (TokenId id = 0; id < rows; ++id) {
    const auto own = added.find(id);
    std::string token(own != added.end() ? own->second.content : tokenizer_.spelling(id));
    GgufTokenType type = normal;
    if (is_sentencepiece && id == pipeline_.bpe.options().unknown_id) {
      type = unknown;
    } else if (tokenizer_.is_special(id)) {
      type = std::ranges::count(text::kGgufVisibleMarkers, token) > 0 ? user_defined : control;
      // llama.cpp would find ChatGLM's "eop" in "people".
      if (own != added.end() && !own->second.only_after.empty()) token = fmt::format("<{}>", token);
    } else if (is_sentencepiece && is_byte_token(token)) {
      type = byte;
    } else if (own != added.end() || whole.contains(id)) {
      // llama.cpp matches user-defined tokens before it replaces spaces by "▁".
      const bool has_spaces = is_sentencepiece && token.find(kVisibleSpace) != std::string::npos;
      if (!has_spaces || scores_[id] == kMinScore) type = user_defined;
      if (has_spaces && type == user_defined) token = replace_all(token, kVisibleSpace, " ");
    }
    if (token.empty() || !taken.insert(token).second) {
      token = fmt::format("[PAD{}]", id);
      type = unused;
    }
    tokens_.push_back(std::move(token));
    types_.push_back(static_cast<std::int32_t>(type));
  }
}

void GgufVocabulary::choose_bos(std::span<const TokenId> chat_ids) {
  const std::span<const TokenId> start = tokenizer_.start_ids();
  for (const TokenId id : start) {
    if (id >= 0 && id < std::ssize(tokens_)) continue;
    throw error("the tokenizer starts every text with token {}, but the model has only {}", id,
                counted(std::ssize(tokens_), "token"))
        .cure("check that the tokenizer and the config are of the same model");
  }
  if (start.size() == 1 && (chat_ids.empty() || chat_ids.front() == start.front())) {
    start_id_ = start.front();
  } else if (!start.empty()) {
    std::string spelled;
    for (const TokenId id : start) spelled += tokens_.at(id);
    notes.push_back(fmt::format(
        "llama.cpp will not add {} by itself, which keeps chats as they were trained; start raw "
        "prompts with it",
        spelled));
  }
  if (!pre_tokenizer_.empty()) return;

  // llama.cpp has one setting for the start of a text and for what follows a special token.
  adds_space_ = gains_space(tokenizer_, "a");
  if (!adds_space_) return;
  const auto special =
      std::ranges::find_if(chat_ids, [&](TokenId id) { return tokenizer_.is_special(id); });
  if (special == chat_ids.end() || !lacks_space_after(tokenizer_, *special)) {
    std::vector<std::string> unspaced;
    for (const auto& [id, token] : pipeline_.added_tokens.by_id()) {
      if (lacks_space_after(tokenizer_, id)) unspaced.push_back(token.content);
    }
    std::ranges::sort(unspaced);
    if (unspaced.empty()) return;
    notes.push_back(fmt::format(
        "llama.cpp puts a space after every added token, and this tokenizer puts none after {}; "
        "GGUF cannot say so, so text that follows one of those gets other tokens there",
        first_few(unspaced)));
    return;
  }
  adds_space_ = false;
  chat_needs_space_ = special != chat_ids.begin();
  notes.emplace_back(
      "llama.cpp will not put a space before a text, which keeps chats as they were trained; start "
      "raw prompts with one");
}

/// llama.cpp's `gemma4` tokenizer follows the merges exactly, where `llama` only has a score for
/// each token. But it always adds BOS, never adds a space, and never merges a line break with other
/// characters.
void GgufVocabulary::choose_gemma4_model(std::span<const TokenId> chat_ids) {
  const auto crosses_lines = [&](const text::Bpe::Merge& merge) {
    const std::string_view token = pipeline_.bpe.vocabulary().spelling(merge.joined);
    return token.find('\n') != std::string_view::npos &&
           token.find_first_not_of('\n') != std::string_view::npos;
  };
  if (gains_space(tokenizer_, "a") || std::ranges::any_of(merges_, crosses_lines)) return;
  if (!start_id_) {
    if (!tokenizer_.start_ids().empty() || chat_ids.empty() || chat_ids.front() != bos_) return;
    start_id_ = bos_;
    notes.push_back(fmt::format("llama.cpp will start raw prompts with {} too, as chats do",
                                tokens_.at(chat_ids.front())));
  }
  model_ = "gemma4";
}

void GgufVocabulary::describe(std::vector<TokenId> end_ids, gguf::Metadata& metadata) {
  metadata.add("tokenizer.ggml.model", model_);
  const std::string usual_splitting = model_ == "gemma4" ? model_ : "default";
  metadata.add("tokenizer.ggml.pre", pre_tokenizer_.empty() ? usual_splitting : pre_tokenizer_);
  metadata.add("tokenizer.ggml.tokens", tokens_);
  metadata.add("tokenizer.ggml.token_type", types_);
  if (pre_tokenizer_.empty()) {
    metadata.add("tokenizer.ggml.scores", scores_);
    metadata.add("tokenizer.ggml.add_space_prefix", adds_space_);
  }
  if (writes_merges_) {
    const text::Vocabulary& vocabulary = pipeline_.bpe.vocabulary();
    std::vector<std::string> pairs;
    pairs.reserve(merges_.size());
    for (const text::Bpe::Merge& merge : merges_) {
      pairs.push_back(
          fmt::format("{} {}", vocabulary.spelling(merge.left), vocabulary.spelling(merge.right)));
    }
    metadata.add("tokenizer.ggml.merges", pairs);
    metadata.add("tokenizer.ggml.clean_spaces", false);
  }
  if (const std::optional<TokenId> id = pipeline_.bpe.options().unknown_id)
    metadata.add_size("tokenizer.ggml.unknown_token_id", *id);

  std::optional<TokenId> bos = start_id_ ? start_id_ : bos_;
  // Without this key, llama.cpp would take some ordinary token for BOS.
  if (!bos && !end_ids.empty()) bos = end_ids.front();
  if (bos) metadata.add_size("tokenizer.ggml.bos_token_id", *bos);
  metadata.add("tokenizer.ggml.add_bos_token", start_id_.has_value());
  // Adding EOS to every text would end every prompt too.
  metadata.add("tokenizer.ggml.add_eos_token", false);
  if (!end_ids.empty()) describe_ends(std::move(end_ids), metadata);
}

void GgufVocabulary::describe_ends(std::vector<TokenId> end_ids, gguf::Metadata& metadata) {
  // Ollama reads the list. llama.cpp has three keys, which go to the tokens that it does not know.
  metadata.add("tokenizer.ggml.eos_token_ids", end_ids);
  const auto is_unknown = [&](TokenId id) {
    return std::ranges::count(text::kGgufKnownEnds, tokens_[id]) == 0;
  };
  std::stable_partition(end_ids.begin() + 1, end_ids.end(), is_unknown);
  constexpr std::array kKeys{"eos", "eot", "eom"};
  for (size_t i = 0; i < end_ids.size(); ++i) {
    if (i < kKeys.size()) {
      metadata.add_size(fmt::format("tokenizer.ggml.{}_token_id", kKeys[i]), end_ids[i]);
    } else if (is_unknown(end_ids[i])) {
      warnings.push_back(fmt::format(
          "GGUF has no key left for the stop token {}, so give it to llama.cpp as a stop string",
          tokens_[end_ids[i]]));
    }
  }
}

std::string GgufVocabulary::name_for_llama_cpp(std::string name) const {
  const auto strips_right = [](const auto& entry) { return entry.second.rstrip; };
  // llama.cpp fails to load a Phi-3 model if one of these tokens is missing.
  const auto exists = [&](const char* token) { return std::ranges::count(tokens_, token) > 0; };
  const bool is_like_phi3 =
      std::ranges::any_of(pipeline_.added_tokens.by_id(), strips_right) &&
      std::ranges::all_of(std::array{"<unk>", "<s>", "</s>", "<|endoftext|>"}, exists);
  for (const std::string_view mark : text::kGgufPhi3Marks) {
    for (size_t at = 0; (at = ascii_lower(name).find(mark, at)) != std::string::npos;) {
      if (is_like_phi3) return name;
      name = fmt::format("{} {}", name.substr(0, at + 3), name.substr(at + mark.size() - 1));
    }
  }
  return is_like_phi3 ? name + " (phi3)" : name;
}

}  // namespace kbit
