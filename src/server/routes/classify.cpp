// POST /classify
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "server/routes/pooling_request.h"
#include "server/routes/reply_memory.h"

namespace kbit::server {
namespace {

/// Multiplies a hidden state by a row-major [labels, hidden size] matrix.
std::vector<float> host_logits(std::span<const float> weight, std::span<const float> hidden) {
  std::vector<float> logits(weight.size() / hidden.size());
  for (size_t i = 0; i < logits.size(); ++i) {
    logits[i] = static_cast<float>(
        std::inner_product(hidden.begin(), hidden.end(), &weight[i * hidden.size()], 0.0));
  }
  return logits;
}

/// vLLM's `probs`, which for a regression are the logits themselves.
std::vector<float> activated(const ScoreHead& head, const std::vector<float>& logits) {
  if (head.has_sigmoid_score) return {1 / (1 + std::exp(-logits[0]))};
  return head.problem_type == ProblemType::regression ? logits : head.probabilities(logits);
}

InputEncoder classifier_encoder(RouteContext& context, const ServedModel& model) {
  Fields& body = context.body;
  const ScoreHead::Input trained_on = model.score_head->input;
  const bool is_chat = trained_on == ScoreHead::Input::chat;
  if (is_chat && !model.chat) {
    throw ApiError(error("the model was trained on chats, but it has no chat template")
                       .cure("start the server with --chat-template"),
                   "model");
  }
  const bool add_special_tokens =
      body.any("messages") != nullptr || body.flag("add_special_tokens").value_or(true);
  return InputEncoder(
      {.tokenizer = model.vocabulary->tokenizer.get(),
       .chat = is_chat ? &*model.chat : nullptr,
       .add_special_tokens = add_special_tokens,
       .appends_eos = add_special_tokens && trained_on == ScoreHead::Input::text_with_eos,
       .max_tokens = context.service.info().context,
       .truncate_prompt_tokens = body.integer("truncate_prompt_tokens", -1),
       .truncation_side = body.text("truncation_side").value_or("right")});
}

}  // namespace

void classify_route(RouteContext& context) {
  constexpr std::uint64_t kItemBytes = 128;
  GenerationRequest generation = request_for_model(context);
  require_task(generation, Task::classify);
  const std::shared_ptr<const ServedModel> model = generation.model;
  const ScoreHead& head = *model->score_head;
  bool activates = true;
  // The first two are vLLM's older names.
  for (const char* key : {"softmax", "activation", "use_activation"})
    activates = context.body.flag(key).value_or(activates);
  read_pooling_inputs(context, classifier_encoder(context, *model), generation);
  for (std::vector<TokenId>& ids : generation.prompts) ids.resize(head.pooled(ids).size());

  const auto write = [model, activates](size_t index, const std::vector<float>& pooled) {
    const ScoreHead& own = *model->score_head;
    const std::vector<float> logits =
        model->score_weight.empty() ? pooled : host_logits(model->score_weight, pooled);
    return fmt::format(R"({{"index":{},"label":{},"probs":{},"num_classes":{}}})", index,
                       dump_json(own.labels[std::ranges::max_element(logits) - logits.begin()]),
                       float_list(activates ? activated(own, logits) : logits), logits.size());
  };
  std::uint64_t label_bytes = 0;
  for (const std::string& label : head.labels)
    label_bytes = std::max(label_bytes, escaped_size(label));
  start_pooling(context, std::move(generation), {.applies_head = model->score_weight.empty()},
                {"classify-", kItemBytes + label_bytes + head.outputs() * kMaxFloatBytes, write});
}

}  // namespace kbit::server
