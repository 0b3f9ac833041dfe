#include "server/routes/generation_request.h"

#include <array>
#include <utility>

#include "base/json_numbers.h"
#include "base/strings.h"
#include "server/access.h"
#include "server/sampling_defaults.h"

namespace kbit::server {
namespace {

/// Settings of vLLM, transformers and llama.cpp that kbit lacks, each with the value that turns it
/// off. Clients often send that value.
constexpr auto kUnsupportedSettings = std::to_array<std::pair<const char*, const char*>>({
    {"early_stopping", "false"},
    {"include_reasoning", "true"},
    {"length_penalty", "1"},
    {"logits_processors", "null"},
    {"mirostat", "0"},
    {"mm_processor_kwargs", "null"},
    {"no_repeat_ngram_size", "0"},
    {"num_beams", "1"},
    {"priority", "0"},
    {"repeat_penalty", "1"},
    {"return_tokens_as_token_ids", "false"},
    {"spaces_between_special_tokens", "true"},
    {"tfs_z", "1"},
    {"top_a", "0"},
    {"typical_p", "1"},
    {"vllm_xargs", "null"},
});

std::vector<std::string> read_stops(Fields& body, const char* key) {
  constexpr size_t kMaxStops = 64;
  constexpr size_t kMaxBytes = 1024;
  const Json* given = body.any(key);
  std::vector<std::string> stops;
  if (given == nullptr) return stops;
  for (const Json& stop : given->is_array() ? *given : Json::array({*given})) {
    const size_t size = stop.is_string() ? stop.get_ref<const std::string&>().size() : 0;
    if (size == 0 || size > kMaxBytes || stops.size() == kMaxStops) {
      throw body.invalid(
          key, fmt::format("a list of up to {} strings of 1 to {} bytes", kMaxStops, kMaxBytes));
    }
    stops.push_back(stop.get<std::string>());
  }
  return stops;
}

ApiError outside_vocabulary(const std::string& field, std::string_view id, int vocab_size) {
  return {error("{} has the token id {}, but the model's ids go from 0 to {}", field,
                id.substr(0, 30), vocab_size - 1)
              .cure("use the model's own tokenizer, or /tokenize"),
          field};
}

std::vector<std::pair<TokenId, float>> read_bias(Fields& body, int vocab_size) {
  std::vector<std::pair<TokenId, float>> bias;
  const Json* given = body.object("logit_bias");
  if (given == nullptr) return bias;
  for (const auto& [key, value] : given->get_ref<const Json::object_t&>()) {
    const TokenId id = to_number<TokenId>(key).value_or(-1);
    if (id < 0 || id >= vocab_size) throw outside_vocabulary("logit_bias", key, vocab_size);
    const std::optional<long double> number = number_of(value);
    if (!number || std::abs(*number) > 100)
      throw body.invalid("logit_bias", "a number from -100 to 100 for each token id");
    bias.emplace_back(id, static_cast<float>(*number));
  }
  return bias;
}

void read_stream_options(Fields& body, GenerationRequest& generation) {
  generation.is_streamed = body.flag("stream").value_or(false);
  std::optional<Fields> options = body.section("stream_options");
  if (!options) return;
  generation.streams_usage = options->flag("include_usage").value_or(false);
  generation.streams_running_usage = options->flag("continuous_usage_stats").value_or(false);
  options->accept({"include_obfuscation", "reasoning_summary_delivery"});
  options->finish();
}

}  // namespace

ApiError no_such_model(const Service& service, const std::string& name) {
  std::vector<std::string> names;
  for (const auto& model : service.models()) names.push_back(model->names[0]);
  return {error("the model '{}' does not exist", name.substr(0, 200))
              .cure("choose among {}", first_few(names)),
          "model", 404, "model_not_found"};
}

void check_capacity(const Service& service, size_t sequences) {
  const int capacity = service.dispatcher().capacity();
  if (std::cmp_less_equal(sequences, capacity)) return;
  throw error("the request asks for {} completions, but the server takes {} at a time", sequences,
              capacity)
      .cure("split it, or start the server with a larger --max-queued-seqs");
}

GenerationRequest request_for_model(RouteContext& context) {
  GenerationRequest generation;
  generation.model_name = context.body.text("model").value_or("");
  if (generation.model_name.empty()) generation.model_name = context.service.models()[0]->names[0];
  generation.model = context.service.find(generation.model_name);
  if (!generation.model) throw no_such_model(context.service, generation.model_name);
  generation.vocab_size = context.service.info().vocab_size;
  generation.settings.use_prefix_cache = context.options.enable_prefix_caching;
  const std::optional<std::string> salt = context.body.text("cache_salt");
  if (salt && salt->empty()) throw context.body.invalid("cache_salt", "a string that is not empty");
  generation.settings.cache_scope = cache_scope(context.api_key, salt.value_or(""));
  return generation;
}

void require_task(const GenerationRequest& generation, Task task) {
  const ServedModel& model = *generation.model;
  if (model.tasks.contains(task)) return;
  const bool generates = model.tasks.contains(Task::generate);
  const char* kind = model.score_head ? "a classifier or a reward model" : "an embedding model";
  const char* route = model.score_head ? "/classify" : "/v1/embeddings";
  if (generates) {
    kind = "a language model";
    route = "/v1/chat/completions or /v1/completions";
  }
  const char* action = task == Task::embed ? "give embeddings" : "classify";
  throw ApiError(error("{} is {}, and does not {}", generation.model_name, kind,
                       task == Task::generate ? "generate text" : action)
                     .cure("use {}{}", route,
                           generates && task == Task::embed
                               ? ", or start the server with --pooling last or --pooling mean"
                               : ""),
                 "model");
}

void read_settings(Fields& body, GenerationRequest& generation, std::optional<int> max_tokens,
                   const char* stop_key) {
  require_task(generation, Task::generate);
  const ServedModel& model = *generation.model;
  GenerateOptions given = read_sampling(body);
  given.max_tokens = max_tokens;
  given.min_tokens = body.integer("min_tokens", 0, model.generation.max_tokens(given));
  given.stop = read_stops(body, stop_key);
  if (const Json* seed = body.any("seed")) {
    if (!seed->is_number_integer()) throw body.invalid("seed", "a whole number");
    given.seed = seed->get<std::uint64_t>();
  }

  Request& request = generation.settings;
  request.max_tokens = model.generation.max_tokens(given);
  request.min_tokens = model.generation.min_tokens(given);
  request.sampling = model.generation.sampling(given);
  request.stop = model.generation.stop(given);
  request.tokenizer = model.vocabulary->tokenizer;
  request.adapter = model.adapter;
  request.adjustments = {read_bias(body, generation.vocab_size),
                         body.number("presence_penalty", -2, 2).value_or(0),
                         body.number("frequency_penalty", -2, 2).value_or(0)};
  request.skip_special_tokens = body.flag("skip_special_tokens").value_or(true);
  if (!body.flag("ignore_eos").value_or(false)) request.end_ids = model.end_ids;
  if (const Json* ids = body.list("stop_token_ids")) {
    constexpr size_t kMaxIds = 1024;
    if (ids->size() > kMaxIds) throw body.invalid("stop_token_ids", "a list of up to 1024 ids");
    for (const TokenId id : read_ids(body, "stop_token_ids", *ids, generation.vocab_size))
      request.end_ids.push_back(id);
  }
  read_stream_options(body, generation);
  body.accept({"user", "store", "metadata", "service_tier", "safety_identifier", "request_id",
               "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"});
  body.unsupported("moderation");
  for (const auto& [key, neutral] : kUnsupportedSettings) body.unsupported(key, neutral);
}

void read_choices(Fields& body, GenerationRequest& generation) {
  constexpr int kMaxChoices = 128;
  generation.choices = body.integer("n", 1, kMaxChoices).value_or(1);
  body.unsupported("best_of", std::to_string(generation.choices));
  for (const char* key : {"use_beam_search", "include_stop_str_in_output", "return_token_ids"})
    body.unsupported(key, "false");
  for (const char* key : {"allowed_token_ids", "bad_words", "truncate_prompt_tokens"})
    body.unsupported(key);
  body.unsupported("prompt_logprobs", "null", "use /v1/completions with echo and logprobs");
  for (const char* key : {"guided_json", "guided_choice", "guided_regex"})
    body.unsupported(key, "null", "use structured_outputs");
}

std::vector<TokenId> read_ids(const Fields& body, const char* key, const Json& value,
                              int vocab_size) {
  if (!value.is_array()) throw body.invalid(key, "a list of token ids");
  std::vector<TokenId> ids;
  ids.reserve(value.size());
  for (const Json& id : value) {
    if (!id.is_number_integer()) throw body.invalid(key, "a list of token ids");
    if (id.get<double>() < 0 || id.get<double>() >= vocab_size)
      throw outside_vocabulary(key, dump_json(id), vocab_size);
    ids.push_back(id.get<TokenId>());
  }
  return ids;
}

std::vector<TokenId> tokenize_prompt(RouteContext& context, const GenerationRequest& generation,
                                     std::string_view text, bool add_special_tokens) {
  const Reservation working = text::reserve_to_encode(text.size(), *context.memory);
  return generation.tokenizer().encode(text, add_special_tokens);
}

std::string detokenize_prompt(RouteContext& context, const GenerationRequest& generation,
                              std::span<const TokenId> ids) {
  // JSON's longest escape has six bytes, and the text and the response both double as they grow.
  constexpr std::uint64_t kFactor = 16;
  std::uint64_t bytes = 0;
  for (const TokenId id : ids) bytes += generation.tokenizer().spelling(id).size() + 1;
  context.memory->add(kFactor * bytes, {"the text of its tokens", "send fewer"});
  return generation.tokenizer().detokenize(ids, false);
}

void set_grammar(GenerationRequest& generation, grammar::AnswerRules rules,
                 const std::string& field, const Reservation& memory) {
  generation.format.calls_may_follow_text = !rules.content;
  generation.settings.shown_ids = generation.format.find_special_markers(generation.tokenizer());
  if (generation.format.tools.empty() && !rules.content) return;
  rules.format = generation.format;
  try {
    generation.settings.grammar = std::make_shared<grammar::Grammar>(
        grammar::answer_grammar(rules, generation.tokenizer(), memory.sibling()));
  } catch (const OutOfRequestMemory&) {
    throw;
  } catch (const Error& failure) {
    throw ApiError(failure, field, 400, "invalid_json_schema");
  }
  generation.settings.trie = generation.model->vocabulary->trie();
}

}  // namespace kbit::server
