#include "server/routes/pooling_request.h"

#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/routes/openai_chat.h"
#include "server/routes/reply.h"

namespace kbit::server {
namespace {

class PoolingReply final : public Reply {
 public:
  /// The response is held twice while its items are joined.
  PoolingReply(RouteContext& context, GenerationRequest given, size_t inputs, PooledItems items)
      : Reply(context, std::move(given), items.id_prefix,
              {.text = 0, .logprob = 0, .repeated = 2 * inputs * items.max_bytes}),
        items_(std::move(items)),
        data_(inputs) {}

 private:
  void on_event(size_t index, const Event& event) override {
    data_[index] = items_.write(index, event.pooled);
  }
  void on_end() override { respond_with_list("list", "data", std::move(data_)); }

  PooledItems items_;
  std::vector<std::string> data_;
};

void read_pooled_chat(RouteContext& context, const InputEncoder& encoder,
                      GenerationRequest& generation) {
  Fields& body = context.body;
  if (body.any("input") != nullptr)
    throw ApiError(error("both input and messages are given").cure("drop one"), "input");
  generation.prompt_field = "messages";
  ChatRequest chat = read_chat(body, *context.memory);
  chat.add_generation_prompt = body.flag("add_generation_prompt").value_or(false);
  prepare_chat(context, std::move(chat), generation);
  generation.settings.grammar = nullptr;
  generation.prompts[0] = encoder.fit(std::move(generation.prompts[0]));
}

void read_input_list(RouteContext& context, const InputEncoder& encoder,
                     GenerationRequest& generation) {
  // This is OpenAI's limit.
  constexpr size_t kMaxInputs = 2048;
  constexpr const char* kExpected = "a string, a list of token ids, or a list of either kind";
  Fields& body = context.body;
  generation.prompt_field = "input";
  const Json* given = body.any("input");
  if (given == nullptr || (!given->is_string() && (!given->is_array() || given->empty())))
    throw body.invalid("input", kExpected);
  const bool are_texts = has_text_input(body);
  const auto add = [&](const Json& input) {
    if (are_texts ? !input.is_string() : !input.is_array()) throw body.invalid("input", kExpected);
    generation.prompts.push_back(
        are_texts ? encoder.encode(input.get_ref<const std::string&>(), *context.memory)
                  : encoder.fit(read_ids(body, "input", input, generation.vocab_size)));
  };
  if (given->is_string() || given->front().is_number()) return add(*given);
  if (given->size() > kMaxInputs) {
    throw ApiError(error("input has {} entries", given->size()).cure("send at most {}", kMaxInputs),
                   "input");
  }
  for (const Json& input : *given) add(input);
}

}  // namespace

bool has_text_input(Fields& body) {
  const Json* given = body.any("input");
  return given != nullptr && (given->is_string() ||
                              (given->is_array() && !given->empty() && given->front().is_string()));
}

void read_pooling_inputs(RouteContext& context, const InputEncoder& encoder,
                         GenerationRequest& generation) {
  Fields& body = context.body;
  body.accept({"user", "request_id"});
  body.unsupported("priority", "0");
  body.unsupported("stream", "false");
  try {
    if (body.any("messages") != nullptr) return read_pooled_chat(context, encoder, generation);
    read_input_list(context, encoder, generation);
  } catch (const InputTooLong& failure) {
    throw ApiError(failure, generation.prompt_field, 400, "context_length_exceeded");
  }
}

std::string float_list(std::span<const float> values) {
  return fmt::format("[{}]", fmt::join(values, ","));
}

void start_pooling(RouteContext& context, GenerationRequest generation, const Pooling& pooling,
                   PooledItems items) {
  generation.settings.adapter = generation.model->adapter;
  generation.settings.pooling = pooling;
  const size_t inputs = generation.prompts.size();
  Reply::start(
      std::make_shared<PoolingReply>(context, std::move(generation), inputs, std::move(items)),
      context);
}

}  // namespace kbit::server
