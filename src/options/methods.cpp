#include "options/methods.h"

#include <algorithm>
#include <string>
#include <vector>

#include <fmt/ranges.h>

#include "base/log.h"
#include "base/message.h"
#include "base/strings.h"
#include "options/reader.h"
#include "options/tables.h"
#include "options/values.h"

namespace kbit::options {

void require_options_of(std::string_view method, TrainOptions options) {
  TrainOptions defaults;
  const Reader initial(table_of(defaults));
  const Reader current(table_of(options));
  std::vector<std::string> foreign;
  for (size_t i = 0; i < current.rows().size(); ++i) {
    const Option& option = *current.rows()[i];
    if (option.traits.methods.empty() || option.value.show() == initial.rows()[i]->value.show())
      continue;
    const std::vector<std::string> owners =
        split_choices(replace_all(option.traits.methods, " ", "|"));
    if (std::ranges::count(owners, method) != 0) continue;
    foreign.push_back(fmt::format("{} is for {}", spell_options(("--" + option.name).c_str()),
                                  fmt::join(owners, ", ")));
  }
  if (foreign.empty()) return;
  throw UsageError(format_message("--method is {}, but {}", method, fmt::join(foreign, "; ")),
                   spell_options("choose that --method, or leave the option out"));
}

void require_sft_loss(const MethodOptions& options) {
  // TRL's chunked loss is the same loss, computed in less memory.
  const auto is_nll = [](const std::string& type) {
    return type == "nll" || type == "chunked_nll";
  };
  if (options.loss_type.size() <= 1 && std::ranges::all_of(options.loss_type, is_nll)) return;
  throw UsageError(format_message("--loss-type {} is not supported yet for SFT",
                                  fmt::join(options.loss_type, " ")),
                   spell_options("leave it out, or choose the --method that it belongs to"));
}

void check_task_type(const Given& given, const MethodOptions& options) {
  // CAUSAL_LM is TRL's default for every trainer, so a file may have it for any method.
  const bool has_head = options.method == "classify" || options.method == "reward";
  if (given.text == "CAUSAL_LM" || (has_head && given.text == "SEQ_CLS")) return;
  if (given.text != "SEQ_CLS")
    throw UsageError(given.describe() + " is not supported yet", "leave it out");
  throw UsageError(given.describe() + " asks for a score head",
                   spell_options("add --method classify or --method reward"));
}

void check_best_metric(const Given& given, bool means_reward, const MethodOptions& options) {
  const bool ranks_by_reward = options.method == "grpo" || options.method == "rloo";
  if (means_reward == ranks_by_reward) return;
  if (means_reward) {
    throw UsageError(given.describe() + " is not supported yet, except for GRPO and RLOO",
                     "leave it out, and the best step has the lowest held-out loss");
  }
  log::warning("{} has no effect: the best step of {} has the highest held-out reward",
               given.describe(), options.method);
}

}  // namespace kbit::options
