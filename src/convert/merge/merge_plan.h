// The steps that `merge` and `export` have in common.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "convert/merge/merger.h"
#include "runtime/opened_model.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit {

/// Whether `--into` asks for the base as it was before quantizing. Throws if it is neither choice.
bool is_into_original(const std::string& into);

/// Throws if `option` is given for a model without an adapter.
void require_adapter(const OpenedModel& opened, std::string_view option, bool is_given);

/// The plans for streaming base plus adapter. The constructor downloads the weights.
struct MergePlan {
  MergePlan(OpenedModel& opened, bool into_original, bool requantizes = false);

  void warn_if_untrained(const MergeMetrics& metrics) const;

  /// The model as kbit would run it.
  LoadPlan loaded;
  /// The base that the adapter is merged into.
  LoadPlan base;
  /// The base that the adapter records, or else the one that it is added to.
  LoadPlan trained_on;
  const AdapterPlan* adapter;
  Merger merger;
};

/// The chat templates by name, with the variables of `--chat-template-kwargs` as their defaults.
std::map<std::string, std::string> chat_templates_with_defaults(const OpenedModel& opened);

/// All EOS token ids, the tokenizer's `eos_token` first.
std::vector<TokenId> all_end_ids(const OpenedModel& opened, const text::Tokenizer& tokenizer);

/// The adapters that the model holds once its own is merged in. See Architecture::merged_adapters.
std::vector<std::string> adapters_after_merge(const OpenedModel& opened);

}  // namespace kbit
