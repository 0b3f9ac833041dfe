// The request fields that all generation routes have in common.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/grammar/answer.h"
#include "server/routes/routes.h"

namespace kbit::server {

inline constexpr int kMaxLogprobs = 20;

/// The sequences that one request asks for: `choices` for each of the prompts.
struct GenerationRequest {
  std::shared_ptr<const ServedModel> model;
  /// The model's name, as the request gave it.
  std::string model_name;
  int vocab_size = 0;
  std::vector<std::vector<TokenId>> prompts;
  /// The field that the prompts came from, for error messages.
  std::string prompt_field;
  int choices = 1;
  /// The engine's request, without its prompt.
  Request settings;
  text::OutputFormat format;
  bool is_streamed = false;
  bool streams_usage = false;
  /// Whether every chunk has the usage so far.
  bool streams_running_usage = false;

  const text::Tokenizer& tokenizer() const { return *model->vocabulary->tokenizer; }
};

ApiError no_such_model(const Service& service, const std::string& name);
/// Throws if so many sequences exceed the capacity of even an idle server.
void check_capacity(const Service& service, size_t sequences);
/// Reads `model` and `cache_salt`.
GenerationRequest request_for_model(RouteContext& context);
/// Throws if the model cannot do `task`, and names the routes that it does serve.
void require_task(const GenerationRequest& generation, Task task);
/// Reads the fields of sampling and streaming. `stop_key` is the field of the stop strings.
void read_settings(Fields& body, GenerationRequest& generation, std::optional<int> max_tokens,
                   const char* stop_key = "stop");
/// Reads `n`, and rejects the vLLM extensions that kbit lacks.
void read_choices(Fields& body, GenerationRequest& generation);
/// `value` is the member `key`, or one of its elements.
std::vector<TokenId> read_ids(const Fields& body, const char* key, const Json& value,
                              int vocab_size);
/// Tokenizes `text`, and reserves the ids' memory in the context.
std::vector<TokenId> tokenize_prompt(RouteContext& context, const GenerationRequest& generation,
                                     std::string_view text, bool add_special_tokens);
/// Detokenizes `ids`, and reserves memory in the context for the text and a response that holds it.
std::string detokenize_prompt(RouteContext& context, const GenerationRequest& generation,
                              std::span<const TokenId> ids);

/// Compiles the grammar for constrained decoding, if `rules` or the request's tools need one.
void set_grammar(GenerationRequest& generation, grammar::AnswerRules rules,
                 const std::string& field, const Reservation& memory);

}  // namespace kbit::server
