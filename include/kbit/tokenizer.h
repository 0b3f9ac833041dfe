#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kbit {

using TokenId = std::int32_t;

/// The messages of a chat, with everything else that a chat template reads.
class Conversation {
 public:
  Conversation();
  /// Takes an object with `messages`, and optionally `tools`, `documents`, `add_generation_prompt`
  /// (true if absent), `continue_final_message` and `chat_template_kwargs`; or the list of messages
  /// alone.
  static Conversation from_json(std::string_view json);

  /// `reasoning` is what an assistant thought before it wrote `content`.
  Conversation& add(std::string_view role, std::string_view content,
                    std::string_view reasoning = {});
  const std::string& json() const { return json_; }

 private:
  std::string json_;
};

struct TokenizerOptions {
  /// A branch, tag or commit of a hub model. Empty means `main`.
  std::string revision;
  /// The folder or hub id of a PEFT adapter to apply. Its tokenizer and chat template, if it has
  /// them, take the place of the model's.
  std::string adapter;
  /// A Jinja template to use in place of the model's own: a file, or the template's text.
  std::string chat_template;
  /// A JSON object of further variables for the template.
  std::string chat_template_kwargs;
  /// Lets the spelling of a special token inside a chat message become that token.
  bool allow_special_tokens = false;
};

struct RenderedChat {
  std::string text;
  std::vector<TokenId> ids;
};

/// A model's tokenizer and chat template. Cheap to copy, and safe to use from several threads.
class Tokenizer {
 public:
  /// `model` is a hub id or a folder. Only its tokenizer files are read.
  static Tokenizer load(const std::string& model, const TokenizerOptions& options = {});

  std::vector<TokenId> encode(std::string_view text, bool add_special_tokens = true) const;
  std::string decode(std::span<const TokenId> ids, bool skip_special_tokens = true) const;

  bool has_chat_template() const;
  RenderedChat render(const Conversation& conversation) const;

 private:
  friend class Model;
  struct State;
  explicit Tokenizer(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace kbit
