// The training method, and the options that several methods share.
#include "options/methods.h"

#include "options/groups.h"
#include "options/values.h"

namespace kbit::options {

Group method_group(MethodOptions& o) {
  Group group{"Training method", Resume::must_match};
  group.add("method", one_of("sft|dpo|kto|grpo|rloo|distill|classify|reward", o.method, "NAME"),
            "The training method: {}", {.default_text = "sft"});
  group.add("beta", number(o.beta),
            "How closely the policy is held to the reference model. In distillation, 0 is the "
            "forward KL divergence and 1 the reverse one",
            {.default_text = "0.1 for dpo and kto, 0 for grpo, 0.05 for rloo, 1 for distill",
             .methods = "dpo kto grpo rloo distill"});
  group.add(
      "loss-type", names(o.loss_type),
      "For dpo, one or more of sigmoid, sigmoid_norm, ipo, hinge, robust, apo_zero, apo_down, "
      "bco_pair and sft. For kto, kto or apo_zero_unpaired. For grpo, dapo, grpo, dr_grpo, "
      "bnpo or cispo",
      {.default_text = "the first of each list", .methods = "sft dpo kto grpo"});
  group.add("loss-weights", numbers(o.loss_weights), "For dpo, the weight of each --loss-type",
            {.default_text = "1 each", .methods = "dpo"});
  group.add("label-smoothing", number(o.label_smoothing, 0, 1),
            "For dpo's robust loss, the probability that a preference is flipped",
            {.methods = "dpo"});
  group.add("desirable-weight", number(o.desirable_weight),
            "For kto, the weight of the desirable rows", {.methods = "kto"});
  group.add("undesirable-weight", number(o.undesirable_weight),
            "For kto, the weight of the undesirable rows", {.methods = "kto"});
  group.add("disable-dropout", flag(o.disable_dropout), "Train without the adapter's dropout",
            {.default_text = "on for dpo, kto and reward"});
  group.add("teacher-model-name-or-path", path("MODEL", o.teacher_model_name_or_path),
            "For distill, the teacher: a model with the student's vocabulary",
            {.resume = Resume::by_effect, .methods = "distill"});
  group.add("teacher-model-revision", text("REVISION", o.teacher_model_revision),
            "The branch, tag or commit of a teacher on the hub",
            {.resume = Resume::by_effect, .methods = "distill"});
  group.add("teacher-quant", one_of(kQuantFormats, o.teacher_quant, "FORMAT"),
            "The format of the teacher's weights, as for --quant",
            {.default_text = "as stored", .resume = Resume::by_effect, .methods = "distill"});
  group.add("center-rewards-coefficient", number(o.center_rewards_coefficient),
            "For reward, the weight of a penalty that keeps the mean reward near 0",
            {.methods = "reward"});
  group.finish = [&o] {
    if (o.method.empty() || o.method == "sft") require_sft_loss(o);
  };
  return group;
}

}  // namespace kbit::options
