#include "text/chat/chat_format.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "text/chat/chat_request.h"
#include "text/chat/chat_templates.h"
#include "text/chat/content_parts.h"
#include "text/chat/prefill.h"
#include "text/tokenizer/formats/tokenizer_config.h"

namespace kbit::text {
namespace {

/// Returns the ranges in which no special token is matched. They cover all text from the request,
/// except a bare role: templates build tokens around those, as in `'<|' + role + '|>'`.
std::vector<ByteRange> guarded_ranges(const jinja::Rendered& rendered, const Json& messages) {
  std::set<std::string> roles;
  for (const Json& message : messages) {
    std::string role = ascii_lower(message["role"].get_ref<const std::string&>());
    // A role with punctuation stays guarded, since it could supply a token's brackets.
    if (role.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string::npos) {
      roles.insert(std::move(role));
    }
  }
  std::vector<ByteRange> ranges;
  for (const auto [begin, end] : rendered.untrusted) {
    const std::string_view text = std::string_view(rendered.text).substr(begin, end - begin);
    if (!roles.contains(ascii_lower(text))) ranges.push_back({begin, end});
  }
  return ranges;
}

/// A template's memory use is not known beforehand. Nearly all fit a limit in proportion to their
/// input, and the others get a second try with half of the free memory.
jinja::Rendered render_within(const jinja::Template& chosen, const Json& trusted,
                              const Json& untrusted, const Reservation& memory) {
  if (!memory.is_limited()) return chosen.render(trusted, untrusted);
  Reservation working = memory.sibling();
  const auto render = [&](std::uint64_t bytes) {
    jinja::Limits limits;
    limits.memory_bytes = std::min<std::uint64_t>(limits.memory_bytes, bytes);
    // The limit counts neither malloc's overhead nor the result.
    working.cover(2 * limits.memory_bytes, {"the chat template", "shorten the conversation"});
    return chosen.render(trusted, untrusted, limits);
  };
  const std::uint64_t usual = (256 << 10) + memory.size();
  try {
    return render(usual);
  } catch (const OutOfRequestMemory&) {
    throw;
  } catch (const Error&) {
    const std::uint64_t generous = (working.size() + working.available()) / 4;
    if (generous <= usual) throw;
    return render(generous);
  }
}

}  // namespace

struct ChatFormat::State {
  std::shared_ptr<const Tokenizer> tokenizer;
  ChatTemplates templates;
  /// The builder takes precedence over the templates.
  ChatBuilder builder;
  /// The special tokens by name, and the variables from the options.
  Json variables = Json::object();
  bool allow_special_tokens = false;
  bool always_lists_tools = false;
};

ChatFormat::ChatFormat(std::shared_ptr<const State> state) : state_(std::move(state)) {}

std::optional<ChatFormat> ChatFormat::load(const Repository& repository,
                                           std::shared_ptr<const Tokenizer> tokenizer,
                                           const TokenizerOptions& options,
                                           const TokenizerClass& tokenizer_class) {
  Json kwargs = Json::object();
  if (!options.chat_template_kwargs.empty()) {
    kwargs = parse_json(options.chat_template_kwargs, "chat_template_kwargs");
    check_template_kwargs(kwargs);
  }

  State state;
  state.tokenizer = std::move(tokenizer);
  state.allow_special_tokens = options.allow_special_tokens;
  state.templates = options.chat_template.empty()
                        ? ChatTemplates::find(repository)
                        : ChatTemplates::from_option(options.chat_template);
  if (options.chat_template.empty() && !repository.has("chat_template.jinja")) {
    state.builder = tokenizer_class.chat_builder;
  }
  if (state.templates.empty() && !state.builder.write) return {};

  const TokenizerConfig config(repository, tokenizer_class);
  for (const auto& [name, token] : config.named_tokens()) state.variables[name] = token.content;
  state.variables.update(kwargs);
  return ChatFormat(std::make_shared<const State>(std::move(state)));
}

ChatFormat ChatFormat::from_template(const std::string& source,
                                     std::shared_ptr<const Tokenizer> tokenizer,
                                     bool allow_special_tokens) {
  auto state = std::make_shared<State>();
  state->tokenizer = std::move(tokenizer);
  state->templates = ChatTemplates::from_source(source);
  state->allow_special_tokens = allow_special_tokens;
  return ChatFormat(std::move(state));
}

std::string ChatFormat::template_source() const {
  return state_->builder.write ? "" : state_->templates.default_source();
}

bool ChatFormat::is_built_from_ids() const {
  return static_cast<bool>(state_->builder.write);
}

const Json& ChatFormat::default_variables() const {
  return state_->variables;
}

bool ChatFormat::needs_parts() const {
  return !template_source().empty() && state_->templates.needs_parts(false);
}

ChatFormat ChatFormat::with_template(const std::string& source) const {
  auto state = std::make_shared<State>(*state_);
  state->templates = ChatTemplates::from_source(source);
  state->builder.write = nullptr;
  state->always_lists_tools = false;
  return ChatFormat(std::move(state));
}

ChatFormat ChatFormat::for_tools() const {
  auto state = std::make_shared<State>(*state_);
  state->always_lists_tools = state->templates.has_template_for_tools();
  return ChatFormat(std::move(state));
}

std::string ChatFormat::render_sample(std::string_view conversation) const {
  try {
    return render(parse_json(conversation, "a sample")).text;
  } catch (const Error&) {
    return {};
  }
}

RenderedChat ChatFormat::render(const Json& request) const {
  Reservation unlimited;
  return render(request, unlimited);
}

RenderedChat ChatFormat::render(const Json& request, Reservation& memory) const {
  Json variables = chat_variables(request);
  std::optional<std::string> prefill;
  if (find_prefill(request)) prefill = mark_prefill(variables["messages"]);
  if (!state_->builder.declines(variables)) {
    if (prefill) {
      throw error("this model's chat format cannot continue a final message")
          .cure("give a template with --chat-template FILE");
    }
    PromptWriter writer(*state_->tokenizer, state_->allow_special_tokens, memory);
    state_->builder.write(PlainChat(variables), writer);
    return writer.finish();
  }
  if (state_->templates.empty()) {
    throw error("this model's chat format has no place for the tools of a message")
        .cure("give a template with --chat-template FILE");
  }
  if (state_->always_lists_tools && variables["tools"].is_null())
    variables["tools"] = Json::array();
  const bool has_tools = !variables["tools"].is_null();
  if (state_->templates.needs_parts(has_tools)) wrap_contents_in_parts(variables["messages"]);
  jinja::Rendered rendered =
      render_within(state_->templates.choose(has_tools), state_->variables, variables, memory);
  if (prefill) cut_after_prefill(rendered, *prefill);
  const Reservation working = reserve_to_encode(rendered.text.size(), memory);
  std::vector<ByteRange> guarded;
  if (!state_->allow_special_tokens) guarded = guarded_ranges(rendered, variables["messages"]);
  std::vector<TokenId> ids = state_->tokenizer->encode_guarded(rendered.text, guarded);
  return {std::move(rendered.text), std::move(ids)};
}

}  // namespace kbit::text
