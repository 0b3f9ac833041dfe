// What all generating routes read from a request.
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
  /// As the request had it.
  std::string model_name;
  int vocab_size = 0;
  std::vector<std::vector<TokenId>> prompts;
  /// The field that they came from.
  std::string prompt_field;
  int choices = 1;
  /// All but the prompt.
  Request settings;
  text::AnswerFormat format;
  bool is_streamed = false;
  bool streams_usage = false;
  /// Whether every chunk has the usage so far.
  bool streams_running_usage = false;

  const text::Tokenizer& tokenizer() const { return *model->vocabulary->tokenizer; }
};

ApiError no_such_model(const Service& service, const std::string& name);
/// Throws if even an idle server has no room for so many.
void check_capacity(const Service& service, size_t answers);
/// Reads `model` and `cache_salt`.
GenerationRequest request_for_model(RouteContext& context);
/// Reads the fields of sampling and streaming.
void read_settings(Fields& body, GenerationRequest& generation, std::optional<int> max_tokens);
/// Reads `n`, and refuses what vLLM has besides.
void read_choices(Fields& body, GenerationRequest& generation);
/// `value` is the member `key`, or one of its elements.
std::vector<TokenId> read_ids(const Fields& body, const char* key, const Json& value,
                              int vocab_size);
/// Adds the memory of the ids to that of the visit.
std::vector<TokenId> tokenize_prompt(RouteContext& context, const GenerationRequest& generation,
                                     std::string_view text, bool add_special_tokens);
/// Adds the memory of the text, and of a response that holds it, to that of the visit.
std::string detokenize_prompt(RouteContext& context, const GenerationRequest& generation,
                              std::span<const TokenId> ids);
/// The schema that a format of `{"type": ...}` demands, or null. `nested` is where Chat Completions
/// keeps it.
const Json* read_response_format(std::optional<Fields> format, const char* nested);

/// What an answer may be beyond `generation.format`. Sets the grammar, if any is needed.
void set_grammar(GenerationRequest& generation, grammar::AnswerRules rules,
                 const std::string& field, const Reservation& memory);

}  // namespace kbit::server
