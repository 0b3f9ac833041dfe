#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/json.h"
#include "kbit/tokenizer.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit::text {

/// Turns a conversation into the prompt that a model was trained on. Copies are cheap, and any
/// number of threads may render at once.
class ChatFormat {
 public:
  /// Gives nothing if the model, `options` and `tokenizer_class` all lack a chat format. A fault in
  /// the user's template is thrown here; one in the model's own waits for `render`.
  static std::optional<ChatFormat> load(const Repository& repository,
                                        std::shared_ptr<const Tokenizer> tokenizer,
                                        const TokenizerOptions& options,
                                        const TokenizerClass& tokenizer_class = {});
  /// For a model without a chat format. The template is told no names of special tokens.
  static ChatFormat from_template(const std::string& source,
                                  std::shared_ptr<const Tokenizer> tokenizer,
                                  bool allow_special_tokens);

  /// The text of the default template. Empty if chats are built from ids.
  std::string template_source() const;
  bool is_built_from_ids() const;
  /// The same variables and settings, with one template for every conversation.
  ChatFormat with_template(const std::string& source) const;

  /// `request` is what `Conversation::from_json` takes. The template alone places start tokens.
  RenderedChat render(const Json& request) const;
  /// The same within `memory`, which holds what the copies of `request` take, and gains the result.
  RenderedChat render(const Json& request, Reservation& memory) const;

 private:
  struct State;
  explicit ChatFormat(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

}  // namespace kbit::text
