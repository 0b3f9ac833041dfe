#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "kbit/tokenizer.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit::text {

/// Turns a conversation into the prompt that a model was trained on. Copies are cheap, and any
/// number of threads may render at once.
class ChatFormat {
 public:
  /// Returns nothing if the model, `options` and `tokenizer_class` all lack a chat format. An error
  /// in the user's template is thrown here, and one in the model's own by `render`.
  static std::optional<ChatFormat> load(const Repository& repository,
                                        std::shared_ptr<const Tokenizer> tokenizer,
                                        const TokenizerOptions& options,
                                        const TokenizerClass& tokenizer_class = {});
  /// Makes a format for a model that has none. The template gets no variables such as `eos_token`.
  static ChatFormat from_template(const std::string& source,
                                  std::shared_ptr<const Tokenizer> tokenizer,
                                  bool allow_special_tokens);

  /// Returns the default template's source, or an empty string if chats are built from ids.
  std::string template_source() const;
  bool is_built_from_ids() const;
  /// The template's variables where a request does not set them, as an object.
  const Json& default_variables() const;
  /// Whether the default template reads content only as a list of parts, which `render` provides.
  bool needs_parts() const;
  /// Returns a copy that renders every conversation with `source`.
  ChatFormat with_template(const std::string& source) const;
  /// Returns a copy that uses any template named "tool_use" even where no tools are listed, since
  /// the default template beside it would drop earlier calls.
  ChatFormat for_tools() const;

  /// `request` is what `Conversation::from_json` takes. Only the template adds BOS tokens.
  RenderedChat render(const Json& request) const;
  /// Renders within `memory`, which already covers the copies of `request` and grows by the result.
  RenderedChat render(const Json& request, Reservation& memory) const;
  /// Renders a conversation that is given as JSON text. Returns "" if the format rejects it.
  std::string render_sample(std::string_view conversation) const;

 private:
  struct State;
  explicit ChatFormat(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

}  // namespace kbit::text
