#include "train/rewards/reward_models.h"

#include <algorithm>
#include <optional>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/json_numbers.h"
#include "base/log.h"
#include "model/digest.h"
#include "model/loading/memory_plan.h"
#include "runtime/model_state.h"
#include "train/plan.h"
#include "train/rewards/built_in.h"

namespace kbit::train {
namespace {

/// Whether an entry of `--reward-funcs` is a folder or a hub id.
bool names_reward_model(const std::string& entry, const RewardOptions& options) {
  std::error_code absent;
  return !is_built_in_reward(entry) &&
         std::ranges::count(options.custom_functions, entry, &RewardFunction::name) == 0 &&
         (entry.find('/') != std::string::npos || fs::is_directory(entry, absent));
}

OpenedModel open_reward_model(const std::string& name, const OpenedModel& policy) {
  LoadOptions options;
  options.compute_dtype = policy.options.compute_dtype;
  options.chat_template_kwargs = policy.options.chat_template_kwargs;
  options.allow_special_tokens = policy.options.allow_special_tokens;
  options.speculative = false;
  // This device is never used, so it is the cheapest to open.
  options.device = "cpu";
  options.threads = 1;
  OpenedModel opened(name, options, QuantPolicy(options), DefaultQuant::none);
  const std::optional<ScoreHead>& head = opened.architecture.score_head;
  if (!head || head->outputs() != 1) {
    throw error("it has {}, where one score is needed",
                head ? fmt::format("{} labels", head->outputs()) : "no score head")
        .cure("give a model like those of `kbit train --method reward`");
  }
  return opened;
}

}  // namespace

class RewardModels::Scorer {
 public:
  explicit Scorer(std::string model) : name_(std::move(model)) {}

  const std::string& name() const { return name_; }

  void open(const OpenedModel& policy, bool has_chats, int context) {
    OpenedModel& opened = opened_.emplace(open_reward_model(name_, policy));
    const ModelText text = read_model_text(opened);
    if (has_chats && !text.chat) {
      throw error("it has no chat template, but the prompts are chats")
          .cure("add the template that it was trained with, or give prompts of plain text");
    }
    // TRL pools by the tokenizer's pad token. A head that kbit trained knows its own.
    if (ScoreHead head = *opened.architecture.score_head; head.input == ScoreHead::Input::text) {
      const std::optional<TokenId> pad = text.tokenizer->pipeline().pad_id;
      head.pad_token_id = pad ? pad : text.tokenizer->eos_id();
      opened.set_score_head(head);
    } else if (has_chats && head.input != ScoreHead::Input::chat) {
      log::warning("the reward model {} was trained on plain text, but the prompts are chats",
                   name_);
    }
    // Its tokenizer may need more tokens than the policy's, and its template may be longer.
    opened.options.max_model_len = static_cast<int>(std::min<std::int64_t>(
        opened.architecture.spec.max_positions, std::int64_t{2} * context + 256));
    if (!opened.needs_download()) opened.read_headers();
  }

  MemoryEstimate estimate(const OpenedModel& policy) const {
    return plan_memory(opened_->plan(), *policy.backend, opened_->options, policy.budget())
        .estimate;
  }

  std::string digest() const {
    // A commit identifies the weights on the hub without a download.
    const std::optional<std::string> commit = opened_->repository.commit();
    return fmt::format("{}{}",
                       commit ? *commit : fmt::format("{:016x}", model_digest(opened_->plan())),
                       opened_->adapter_plan ? "+" + opened_->adapter_plan->digest() : "");
  }

  void load(const OpenedModel& policy) {
    const MemoryEstimate memory = estimate(policy);
    opened_->options.kv_cache_memory_bytes = memory.cache + memory.states;
    opened_->backend = policy.backend;
    model_.emplace(*opened_);
  }

  RewardOutput score(const RewardBatch& batch) {
    std::vector<std::vector<TokenId>> sequences;
    sequences.reserve(batch.inputs.size());
    for (const RewardInput& input : batch.inputs) fit(sequences.emplace_back(encode(input)));
    RewardOutput output;
    for (const Classification& result : model_->classify(sequences))
      output.rewards.emplace_back(result.logits[0]);
    return output;
  }

 private:
  std::vector<TokenId> encode(const RewardInput& input) const {
    Json prompt = parse_json_as_spelled(input.prompt_json, "the prompt");
    const ScoreHead::Input trained_on = model_->require_score_head().input;
    if (prompt.is_string() && trained_on != ScoreHead::Input::chat) {
      const std::string text = prompt.get<std::string>() + input.completion;
      // TRL adds no special tokens here, though it trains with them.
      return trained_on == ScoreHead::Input::text ? model_->require_tokenizer().encode(text, false)
                                                  : model_->ids_to_classify(text);
    }
    if (prompt.is_string()) prompt = Json::array({{{"role", "user"}, {"content", prompt}}});
    prompt.push_back({{"role", "assistant"}, {"content", input.completion}});
    return model_->ids_to_classify(Conversation::from_json(dump_json(prompt)));
  }

  /// Keeps the end of a sequence that exceeds the context, since that has the pooled token.
  void fit(std::vector<TokenId>& ids) {
    const int context = model_->info.context;
    if (std::ssize(ids) <= context) return;
    if (!std::exchange(has_truncated_, true)) {
      log::warning(
          "a prompt and its completion take {} tokens of the reward model {}, which sees only the "
          "last {} of such sequences",
          ids.size(), name_, context);
    }
    ids.erase(ids.begin(), ids.end() - context);
  }

  std::string name_;
  std::optional<OpenedModel> opened_;
  std::optional<Model::State> model_;
  bool has_truncated_ = false;
};

RewardModels::RewardModels(const RewardOptions& options) {
  if (!options.reward_model_name_or_path.empty())
    scorers_.push_back(std::make_shared<Scorer>(options.reward_model_name_or_path));
  for (const std::string& entry : options.reward_funcs) {
    if (names_reward_model(entry, options)) scorers_.push_back(std::make_shared<Scorer>(entry));
  }
}

RewardSet RewardModels::reward_set(RewardOptions options) const {
  std::vector<RewardFunction> first;
  for (const std::shared_ptr<Scorer>& scorer : scorers_) {
    const bool is_first = first.empty() && !options.reward_model_name_or_path.empty();
    (is_first ? first : options.custom_functions)
        .push_back(
            {scorer->name(), [scorer](const RewardBatch& batch) { return scorer->score(batch); }});
  }
  return RewardSet::for_training(options, std::move(first));
}

void RewardModels::open(const OpenedModel& policy, const Dataset& prompts, int context) {
  const bool has_chats = std::ranges::any_of(
      prompts.prompts, [](const PromptRow& row) { return !row.prompt.is_string(); });
  for (const std::shared_ptr<Scorer>& scorer : scorers_) {
    try {
      scorer->open(policy, has_chats, context);
    } catch (const Interrupted&) {
      throw;
    } catch (const Error& failure) {
      throw error("the reward model {} cannot be used: {}", scorer->name(), failure.cause())
          .cure("{}", failure.cure());
    }
  }
}

std::uint64_t RewardModels::bytes(const OpenedModel& policy) const {
  std::uint64_t sum = 0;
  for (const std::shared_ptr<Scorer>& scorer : scorers_) sum += scorer->estimate(policy).total;
  return sum;
}

std::string RewardModels::digest() const {
  std::string all;
  for (const std::shared_ptr<Scorer>& scorer : scorers_)
    all += (all.empty() ? "" : " ") + scorer->digest();
  return all;
}

void RewardModels::load(const OpenedModel& policy) {
  for (const std::shared_ptr<Scorer>& scorer : scorers_) scorer->load(policy);
}

}  // namespace kbit::train
