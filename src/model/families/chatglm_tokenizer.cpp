// The tokenizer classes and chat formats of ChatGLM2, ChatGLM3 and GLM-4 in their original layout.
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "model/families/tokenizer_classes.h"

namespace kbit {
namespace {

constexpr int kGlm4Tokens = 151329;

// In a GGUF file, "sop" is spelled as in GLM-4.
constexpr std::string_view kRoundsTemplate = R"([gMASK]<sop>
{%- for message in messages %}
  {%- if message.role == 'user' %}
    {{- '[Round ' ~ (loop.index0 // 2 + 1) ~ ']\n\n问：' ~ message.content ~ '\n\n' }}
  {%- elif message.role == 'assistant' %}
    {{- '答：' ~ message.content ~ '\n\n' }}
  {%- else %}
    {{- raise_exception('ChatGLM2 has only the roles user and assistant') }}
  {%- endif %}
{%- endfor %}
{{- '答：' if add_generation_prompt else '' }})";

/// This template expects `gap` to be set to what SentencePiece puts before a message's content.
constexpr std::string_view kTurnsTemplate = R"([gMASK]<sop>
{%- for message in messages %}
  {{- '<|' ~ ('observation' if message.role == 'tool' else message.role) ~ '|>' }}
  {{- (message.metadata or '') ~ '\n' ~ (gap ~ message.content if message.content else '') }}
{%- endfor %}
{{- '<|assistant|>' if add_generation_prompt else '' }})";

std::optional<int> chatglm_version_in(const std::optional<std::string>& name) {
  const std::string lower = ascii_lower(name.value_or(""));
  const bool second = lower.find("chatglm2") != std::string::npos;
  const bool third = lower.find("chatglm3") != std::string::npos;
  return second != third ? std::optional(second ? 2 : 3) : std::nullopt;
}

void write_chatglm_rounds(const text::PlainChat& chat, text::PromptWriter& prompt) {
  std::string rounds;
  size_t turn = 0;
  for (const text::PlainChat::Message& message : chat.messages) {
    const bool asks = turn++ % 2 == 0;
    const std::string_view role = asks ? "user" : "assistant";
    if (message.role != role) throw chat.bad_role(message, role);
    rounds += asks ? fmt::format("[Round {}]\n\n问：", turn / 2 + 1) : "答：";
    rounds += message.content + "\n\n";
  }
  if (chat.add_generation_prompt) {
    if (turn % 2 == 0) throw chat.bad_role(chat.messages.back(), "user, to have an answer follow");
    rounds += "答：";
  }
  prompt.token("[gMASK]");
  prompt.token("sop");
  prompt.text(rounds);
}

/// A turn is its role, a line of metadata such as a tool's name, and its content.
void write_chatglm_turns(const text::PlainChat& chat, text::PromptWriter& prompt, int version) {
  // An assistant message has an empty line of metadata, and in ChatGLM3 two dummy prefixes.
  const std::string_view answer_start = version == 3 ? " \n " : "\n";
  prompt.token("[gMASK]");
  prompt.token(version == 3 ? "sop" : "<sop>");
  for (const text::PlainChat::Message& message : chat.messages) {
    const std::string role = message.role == "tool" ? "observation" : message.role;
    if (role != "system" && role != "user" && role != "assistant" && role != "observation") {
      throw chat.bad_role(message, "system, user, assistant, observation or tool");
    }
    const Config members(*message.json, "a message");
    std::string content = message.content;
    if (role == "assistant" && content.starts_with(answer_start)) {
      content.erase(0, answer_start.size());
    }
    if (version == 3 && members.has("tools")) {
      if (role != "system") throw chat.bad_role(message, "system, for a message with tools");
      content += "\n" + members.json()["tools"].dump(4);
    }
    prompt.token(fmt::format("<|{}|>", role));
    prompt.text(members.get<std::string>("metadata").value_or("") + "\n");
    prompt.text(content);
  }
  if (chat.add_generation_prompt) prompt.token("<|assistant|>");
}

}  // namespace

int chatglm_version(const Config& config, const Repository& repository) {
  if (const std::optional<int> version = config.get<int>("chatglm_version")) {
    if (*version < 2 || *version > 4) throw config.bad_value("chatglm_version", "2, 3 or 4");
    return *version;
  }
  const Config settings = config_or_empty(repository, "tokenizer_config.json");
  if (settings.get<std::string>("tokenizer_class") == "ChatGLM4Tokenizer" ||
      config.get<int>("padded_vocab_size") >= kGlm4Tokens) {
    return 4;
  }
  // The checkpoint's code is read, never run. Unlike the model's name, it is right in a fine-tune
  // too.
  if (const std::optional<fs::path> code = repository.find("tokenization_chatglm.py")) {
    return read_file(*code).find("<|user|>") != std::string::npos ? 3 : 2;
  }
  for (const auto& name :
       {config.get<std::string>("_name_or_path"), settings.get<std::string>("name_or_path")}) {
    if (const std::optional<int> version = chatglm_version_in(name)) return *version;
  }
  throw error("nothing in {} tells whether it is ChatGLM2 or ChatGLM3", repository.name())
      .cure(R"(add "chatglm_version": 2 or 3 to its config.json)");
}

text::TokenizerClass chatglm_tokenizer_class(const Config& /*settings*/,
                                             const Repository& repository) {
  const int version = chatglm_version(config_or_empty(repository, "config.json"), repository);
  text::TokenizerClass tokenizer_class;
  const auto add = [&](std::initializer_list<const char*> tokens, const char* only_after = "") {
    for (const char* token : tokens) {
      tokenizer_class.extra_tokens.push_back(
          {.content = token, .special = true, .only_after = only_after});
    }
  };

  if (version == 4) {
    tokenizer_class.format = text::TokenizerClass::Format::tiktoken;
    tokenizer_class.split_pattern =
        R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|)"
        R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
    add({"<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"});
    tokenizer_class.named_tokens = {{"eos_token", "<|endoftext|>"}};
    tokenizer_class.start_tokens = {"[gMASK]", "<sop>"};
  } else {
    tokenizer_class.format = text::TokenizerClass::Format::sentencepiece;
    tokenizer_class.prepend_scheme = text::PrependScheme::all;
    add({"[MASK]", "[gMASK]", "[sMASK]"});
    // These are also parts of "philosophy" and "people".
    add({"sop", "eop"}, "[gMASK]");
    tokenizer_class.start_tokens = {"[gMASK]", "sop"};
  }
  tokenizer_class.chat_builder.as_template = [version](const text::Tokenizer& /*tokenizer*/) {
    if (version == 2) return std::string(kRoundsTemplate);
    return fmt::format("{{%- set gap = '{}' %}}\n{}", version == 3 ? " " : "", kTurnsTemplate);
  };
  if (version == 2) {
    tokenizer_class.chat_builder.write = write_chatglm_rounds;
    return tokenizer_class;
  }

  add({"<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"});
  if (version == 4) {
    add({"<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"});
  }
  tokenizer_class.stop_tokens = {"<|user|>", "<|observation|>"};
  tokenizer_class.chat_builder.write = [version](const text::PlainChat& chat,
                                                 text::PromptWriter& prompt) {
    write_chatglm_turns(chat, prompt, version);
  };
  tokenizer_class.chat_builder.reads_tools = version == 3;
  return tokenizer_class;
}

}  // namespace kbit
