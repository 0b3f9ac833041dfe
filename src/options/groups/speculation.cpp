// The options of speculative decoding, and vLLM's JSON form of them.
#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "options/groups.h"
#include "options/setting.h"
#include "options/values.h"

namespace kbit::options {
namespace {

/// The values that both an option and a key of --speculative-config can set.
struct SpeculationSettings {
  Setting<bool> prompt_lookup;
  Setting<std::string> model;
  Setting<std::string> revision;
  Setting<int> tokens;
};

/// These keys tune vLLM's drafters, and cannot change the output.
constexpr std::array<std::string_view, 9> kIgnoredSpeculationKeys{
    "prompt_lookup_min", "prompt_lookup_max",     "draft_tensor_parallel_size",
    "max_model_len",     "disable_by_batch_size", "disable_padded_drafter_batch",
    "quantization",      "enforce_eager",         "disable_logprobs"};

void read_speculative_config(const Given& config, SpeculationSettings& settings) {
  const Json object = Json::parse(config.text, nullptr, /*allow_exceptions=*/false);
  const auto invalid = [&] {
    return config.invalid(R"(a JSON object such as {"model": "MODEL"} or {"method": "ngram"})");
  };
  if (!object.is_object()) throw invalid();
  std::string method;
  bool has_model = false;
  for (const auto& [key, value] : object.items()) {
    if (value.is_null()) continue;
    if (value.is_structured()) throw invalid();
    const Given given{fmt::format("{} in {}", key, config.name),
                      value.is_string() ? value.get<std::string>() : value.dump(), config.source};
    if (key == "method") {
      method = read_choice(given, "draft_model|ngram");
    } else if (key == "model" && (given.text == "ngram" || given.text == "[ngram]")) {
      method = "ngram";
    } else if (key == "model") {
      if (!value.is_string() || given.text.empty()) throw given.invalid("the name of a model");
      settings.model.set(given.text, given);
      has_model = true;
    } else if (key == "revision") {
      settings.revision.set(given.text, given);
    } else if (key == "num_speculative_tokens") {
      settings.tokens.set(read_int(given, 1), given);
    } else if (std::ranges::count(kIgnoredSpeculationKeys, key) > 0) {
      no_effect().store(given);
    } else {
      throw UsageError(fmt::format("{} is not supported", given.name),
                       "use model, revision, method and num_speculative_tokens");
    }
  }
  if (has_model == (method == "ngram")) throw invalid();
  if (method == "ngram") settings.prompt_lookup.set(true, config);
}

/// Makes an option's value go through `setting`, so that the JSON must agree with it.
template <class T, class Field>
Value agreeing(Value value, Field& field, Setting<T>& setting) {
  value.store = [store = value.store, &field, &setting](const Given& given) {
    store(given);
    setting.set(std::optional<T>(field).value_or(T()), given);
  };
  return value;
}

}  // namespace

Group speculation_group(LoadOptions& o) {
  const auto settings = std::make_shared<SpeculationSettings>();
  Group group{"Speculative decoding"};
  group.add("speculative", agreeing(flag(o.speculative), o.speculative, settings->prompt_lookup),
            "N-gram speculative decoding (prompt lookup), used while its draft tokens save time. "
            "It never changes the output",
            {.default_text = "on for CPUs"});
  group.add("draft-model", agreeing(path("MODEL", o.draft_model), o.draft_model, settings->model),
            "A smaller model with the same tokenizer, which drafts tokens while that saves time",
            {.aliases = {"speculative-model"}});
  group.add("draft-revision",
            agreeing(text("NAME", o.draft_revision), o.draft_revision, settings->revision),
            "The branch, tag or commit of the draft model", {.default_text = "main"});
  group.add(
      "num-speculative-tokens",
      agreeing(integer(o.num_speculative_tokens, 1), o.num_speculative_tokens, settings->tokens),
      "Max draft tokens for a sequence in one step; each step chooses its own number");
  // These two functions keep the settings alive for the other rows.
  group.add("speculative-config",
            {Type::json, "JSON",
             [settings](const Given& given) { read_speculative_config(given, *settings); }},
            "vLLM's form of these options, with the keys model, revision, num_speculative_tokens "
            "and method (draft_model or ngram)");
  group.finish = [settings, &o] {
    if (settings->prompt_lookup.value()) o.speculative = settings->prompt_lookup.value();
    o.draft_model = settings->model.value().value_or(o.draft_model);
    o.draft_revision = settings->revision.value().value_or(o.draft_revision);
    o.num_speculative_tokens = settings->tokens.value().value_or(o.num_speculative_tokens);
  };
  return group;
}

}  // namespace kbit::options
