#include "train/data/fallback_template.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "text/chat/tool_fallback.h"
#include "text/output/role_probe.h"
#include "train/data/messages.h"

namespace kbit::train {
namespace {

/// A template that uses no token that a base model has not seen. `start` and `end` must be set.
constexpr std::string_view kPlainTurns = R"({{- start }}
{%- for message in messages %}
  {{- message.role | capitalize }}: {{ message.content }}
  {{- end if message.role == 'assistant' else '' }}
  {{- '\n\n' if add_generation_prompt or not loop.last else '' }}
{%- endfor %}
{{- 'Assistant:' if add_generation_prompt else '' }}
)";

std::string plain_template(const text::Tokenizer& tokenizer, const EndTokens& ends) {
  std::string start;
  for (const TokenId id : tokenizer.start_ids()) start += tokenizer.spelling(id);
  return fmt::format("{{%- set start, end = {}, {} %}}\n{}", Json(start).dump(),
                     Json(tokenizer.spelling(ends.default_id())).dump(), kPlainTurns);
}

/// Whether the format renders tools, calls and results. If so, this sets the roles of results.
bool handles_tools(TrainingFormat& chosen, const ChatNeeds& needs, CompatVersion compat) {
  const text::ChatFormat& format = chosen.format;
  const Json request = text::tool_probe(needs.tools, needs.calls);
  const Json calling = text::tool_probe(needs.tools, true);
  if (text::renders_probes(format, request) != true) return false;
  const auto shows_result = [&](const Json& before, const std::string& role) {
    return text::renders_probes(format, text::with_probe_result(before, role)) == true;
  };
  for (const std::string& role : needs.result_roles) {
    // Clients send "tool", and many templates would print any other role as it is.
    const std::array<std::string, 3> names{"tool", role, "observation"};
    const auto* known = std::ranges::find_if(
        names, [&](const std::string& name) { return shows_result(request, name); });
    if (known == names.end()) return false;
    // A template that shows "tool" only after a call does not know the other role, but prints it.
    const bool is_invented = compat >= CompatVersion::v3 && shows_result(calling, "tool");
    chosen.result_roles[role] = is_invented ? "tool" : *known;
  }
  return true;
}

bool leaves_out_system_text(const text::ChatFormat& format, CompatVersion compat) {
  const text::OutputSyntax no_syntax;
  text::RoleProbe probe(format, no_syntax, /*has_tools=*/false);
  return probe.outcome({"system", "user"}) == text::RoleProbe::Outcome::dropped ||
         (compat >= CompatVersion::v5 && probe.refuses_system_role());
}

}  // namespace

void ChatNeeds::add(const ChatSample& chat) {
  tools = tools || chat.context.contains("tools");
  for (const Json& message : chat.messages) {
    system = system || message["role"] == "system";
    calls = calls || message.contains("tool_calls");
    if (is_result_role(message["role"])) result_roles.insert(message["role"].get<std::string>());
  }
}

void TrainingFormat::rename_roles(ChatSample& chat) const {
  for (Json& message : chat.messages) {
    const auto found = result_roles.find(message["role"].get_ref<const std::string&>());
    if (found != result_roles.end()) message["role"] = found->second;
  }
}

TrainingFormat choose_format(const ChatNeeds& needs, const ModelText& model, const EndTokens& ends,
                             CompatVersion compat) {
  const bool uses_tools = needs.tools || needs.calls || !needs.result_roles.empty();
  if (!model.chat) {
    std::string source = plain_template(*model.tokenizer, ends);
    if (uses_tools) source = text::with_tool_prelude(source, false);
    return {text::ChatFormat::from_template(source, model.tokenizer, model.allow_special_tokens),
            source,
            {"the model has no chat template, so a plain one with \"User:\" and \"Assistant:\" is "
             "used, and saved with the adapter"}};
  }

  TrainingFormat chosen{*model.chat};
  if (const auto source = text::with_current_prelude(model.chat->template_source())) {
    chosen.fallback_template = *source;
    chosen.format = model.chat->with_template(*source);
  }
  if (uses_tools && !handles_tools(chosen, needs, compat)) {
    const std::string own = model.chat->template_source();
    chosen.fallback_template = text::with_tool_prelude(
        own.empty() ? plain_template(*model.tokenizer, ends) : own, model.chat->needs_parts());
    chosen.format = model.chat->with_template(chosen.fallback_template);
    chosen.notices.emplace_back(
        "the model's chat template has no place for the data's tools or tool calls, so it is "
        "replaced by one that has, which is saved with the adapter");
  }
  if (needs.system && leaves_out_system_text(chosen.format, compat)) {
    chosen.notices.emplace_back(
        compat < CompatVersion::v3
            ? "the chat template leaves out system messages, and so does this run"
            : "the chat template leaves out system messages, so their text joins the user's, in "
              "training as in serving");
  }
  return chosen;
}

}  // namespace kbit::train
