// POST /v1/completions
#include <algorithm>

#include "base/utf8.h"
#include "server/routes/reply.h"
#include "server/routes/response_format.h"

namespace kbit::server {
namespace {

/// A prompt as it is echoed.
struct Echo {
  std::string text;
  /// The start tokens that the tokenizer added, which are not in the text.
  size_t added = 0;
};

size_t characters_in(std::string_view text) {
  return std::ranges::count_if(text, utf8::starts_character);
}

class CompletionReply final : public Reply {
 public:
  /// `echoes` is empty, or has one for each prompt.
  CompletionReply(RouteContext& context, GenerationRequest given, std::vector<Echo> echoes,
                  const OutputCosts& costs)
      : Reply(context, std::move(given), "cmpl-", costs), echoes_(std::move(echoes)) {}

 private:
  static constexpr const char* kObject = "text_completion";

  struct Choice {
    /// Computes `text_offset`, since an event's text may lag behind its token.
    text::StreamDetokenizer detokenizer;
    size_t offset = 0;
    // The remaining members hold what has not been sent yet.
    std::string text;
    Json logprobs;
    Json finish_reason;
  };

  void on_event(size_t index, const Event& event) override {
    const size_t prompt = index / generation.choices;
    const bool is_new = !choices_.contains(index);
    if (is_new) {
      choices_.emplace(index, Choice{text::StreamDetokenizer(
                                  generation.settings.tokenizer, generation.prompts[prompt],
                                  generation.settings.skip_special_tokens)});
    }
    Choice& choice = choices_.at(index);
    if (is_new && !echoes_.empty()) echo(choice, prompt, event);
    choice.text += event.text;
    if (event.logprobs) {
      list(choice, event.token, &*event.logprobs);
      choice.offset += characters_in(choice.detokenizer.push(event.token));
    }
    if (event.finish != Finish::none)
      choice.finish_reason = event.finish == Finish::stop ? "stop" : "length";
    const bool has_delta = !choice.text.empty() || event.logprobs || event.finish != Finish::none;
    if (generation.is_streamed && has_delta) send_chunk(kObject, take(index));
  }

  void echo(Choice& choice, size_t prompt, const Event& event) {
    choice.text = echoes_[prompt].text;
    if (!generation.settings.logprobs) return;
    const std::vector<TokenId>& ids = generation.prompts[prompt];
    text::StreamDetokenizer detokenizer(generation.settings.tokenizer, {},
                                        /*skip_special_tokens=*/false);
    for (size_t i = 0; i < ids.size(); ++i) {
      list(choice, ids[i], i > 0 ? &event.prompt_logprobs[i - 1] : nullptr);
      if (i >= echoes_[prompt].added) choice.offset += characters_in(detokenizer.push(ids[i]));
    }
    choice.offset = characters_in(choice.text);
  }

  /// Appends a token's log-probabilities. `logprobs` is null for a prompt's first token.
  void list(Choice& choice, TokenId token, const TokenLogprobs* logprobs) const {
    Json top;
    if (logprobs != nullptr) {
      // If several tokens have the same text, the likeliest is kept.
      for (const auto& [other, logprob] : logprobs->top) top.emplace(token_text(other), logprob);
      top.emplace(token_text(token), logprobs->logprob);
    }
    choice.logprobs["tokens"].push_back(token_text(token));
    choice.logprobs["token_logprobs"].push_back(logprobs != nullptr ? Json(logprobs->logprob)
                                                                    : Json());
    choice.logprobs["top_logprobs"].push_back(std::move(top));
    choice.logprobs["text_offset"].push_back(choice.offset);
  }

  Json take(size_t index) {
    Choice& choice = choices_.at(index);
    Json json;
    json["index"] = index;
    json["text"] = std::exchange(choice.text, {});
    json["logprobs"] = std::exchange(choice.logprobs, {});
    json["finish_reason"] = choice.finish_reason;
    return json;
  }

  void on_end() override {
    std::vector<std::string> all;
    all.reserve(choices_.size());
    for (size_t index = 0; index < choices_.size(); ++index) all.push_back(dump_json(take(index)));
    finish_choices(kObject, std::move(all));
  }

  std::vector<Echo> echoes_;
  std::map<size_t, Choice> choices_;
};

/// Reads the prompts into `generation`, and returns their echoes if `is_echoed`.
std::vector<Echo> read_prompts(RouteContext& context, GenerationRequest& generation,
                               bool is_echoed) {
  Fields& body = context.body;
  const Json* given = body.any("prompt");
  if (given == nullptr || (!given->is_string() && !given->is_array()))
    throw body.invalid("prompt", "a string, a list of token ids, or a list of either");
  const bool adds_special_tokens = body.flag("add_special_tokens").value_or(true);
  const text::Tokenizer& tokenizer = generation.tokenizer();
  std::vector<Echo> echoes;
  const auto add = [&](const Json& prompt) {
    if (prompt.is_string()) {
      const auto& text = prompt.get_ref<const std::string&>();
      generation.prompts.push_back(
          tokenize_prompt(context, generation, text, adds_special_tokens && !text.empty()));
      if (is_echoed)
        echoes.push_back({text, adds_special_tokens ? tokenizer.start_ids().size() : 0});
    } else {
      generation.prompts.push_back(read_ids(body, "prompt", prompt, generation.vocab_size));
      if (is_echoed)
        echoes.push_back({detokenize_prompt(context, generation, generation.prompts.back())});
    }
  };
  if (given->is_string() || given->empty() || given->front().is_number()) {
    add(*given);
  } else {
    check_capacity(context.service, given->size() * generation.choices);
    for (const Json& prompt : *given) add(prompt);
  }
  return echoes;
}

}  // namespace

void completions_route(RouteContext& context) {
  constexpr int kDefaultTokens = 16;
  Fields& body = context.body;
  GenerationRequest generation = request_for_model(context);
  generation.prompt_field = "prompt";
  // As in vLLM, an explicit null lifts the limit.
  std::optional<int> limit = body.integer("max_tokens", 0);
  if (!body.json().contains("max_tokens")) limit = kDefaultTokens;
  read_settings(body, generation, limit);
  read_choices(body, generation);
  body.unsupported("suffix", R"("")");
  const bool is_echoed = body.flag("echo").value_or(false);
  generation.settings.logprobs = body.integer("logprobs", 0, kMaxLogprobs);
  generation.settings.scores_prompt = is_echoed && generation.settings.logprobs;
  std::vector<Echo> echoes = read_prompts(context, generation, is_echoed);
  const ResponseFormat format = read_output_constraint(body, *context.memory);
  set_grammar(generation, {.content = format.constraint}, format.field, *context.memory);
  constexpr std::uint64_t kTextCopies = 6;
  OutputCosts costs{.text = generation.is_streamed ? 0 : kTextCopies,
                    .logprob = generation.is_streamed ? 0U : 250U};
  for (const Echo& echo : echoes)
    costs.repeated += kTextCopies * generation.choices * escaped_size(echo.text);
  Reply::start(
      std::make_shared<CompletionReply>(context, std::move(generation), std::move(echoes), costs),
      context);
}

}  // namespace kbit::server
