// On-policy distillation (Agarwal et al. 2024, "On-policy distillation of language models: learning
// from self-generated mistakes"). The student samples a completion of each prompt, and the teacher
// scores the same tokens. With the student's next-token distribution p and the teacher's q:
//
//   loss = the mean over a step's completion tokens of D(p, q)
//
// D is the generalized Jensen-Shannon divergence of DivergenceParams, over the whole vocabulary. No
// gradient flows through the sampling.
#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/log.h"
#include "formats/weight_files.h"
#include "model/digest.h"
#include "options/option.h"
#include "runtime/opened_teacher.h"
#include "runtime/ranks/teachers.h"
#include "train/estimate.h"
#include "train/online/rollout_method.h"
#include "train/optim/optimizer_config.h"

namespace kbit::train {
namespace {

class DivergenceObjective final : public Objective {
 public:
  DivergenceObjective(double beta, double temperature)
      : outputs_{.kind = OutputKind::divergence,
                 .temperature = static_cast<float>(temperature),
                 .beta = static_cast<float>(beta)} {}

  OutputSpec outputs() const override { return outputs_; }

  double loss(std::span<const Sequence> /*group*/, std::span<const Outputs> divergences,
              std::span<OutputGradient> gradient) const override {
    double sum = 0;
    for (const Outputs& own : divergences) sum += own.sum();
    for (OutputGradient& own : gradient) std::ranges::fill(own, 1.0F);
    return sum;
  }

  Metrics metrics(std::span<const Group> /*groups*/,
                  std::span<const GroupOutputs> divergences) const override {
    TokenMeans means;
    for (const GroupOutputs& group : divergences) means.add(group.front());
    return {{"entropy", means.entropy()}};
  }

  bool is_separable() const override { return true; }
  std::optional<float> constant_gradient() const override { return 1.0F; }

 private:
  OutputSpec outputs_;
};

class Distillation final : public RolloutMethod {
 public:
  explicit Distillation(const TrainOptions& given) : RolloutMethod(given, 1, 1) {
    if (given.teacher_model_name_or_path.empty()) {
      throw kbit::options::UsageError(
          spell_options("--method distill needs a teacher"),
          spell_options("give --teacher-model-name-or-path; the student's own name "
                        "means its unquantized weights"));
    }
    if (!(*given.beta >= 0 && *given.beta <= 1)) {
      throw error("--beta is {}, but in distillation it is a fraction", *given.beta)
          .cure("give a number from 0, the forward KL divergence, to 1, the reverse one");
    }
  }

  void accept_data(OpenedModel& opened, const TrainingData& data) override {
    RolloutMethod::accept_data(opened, data);
    student_ = &opened;
    teacher_.emplace(teacher_source(opened));
    const OpenedModel& teacher = teacher_->model();
    teacher_->check_vocabulary(opened);
    const int context = source_settings().needs.context;
    if (const int positions = teacher.architecture.spec.max_positions; context > positions) {
      throw error(
          "a prompt and its completion may have {} tokens, but the teacher {} was made for {} "
          "positions",
          context, teacher.name, positions)
          .cure("lower --max-completion-length, or drop long prompts with --max-length");
    }
    if (has_weights(teacher.repository) && !teacher.needs_download()) teacher_->read_headers();
    const std::string quant = teacher.plan().quant_name();
    log::info("teacher: {} ({})", teacher.name, quant == "none" ? "unquantized" : quant);
  }

  void add_needs(const OpenedModel& opened, const TrainingPlan& plan,
                 MemoryNeeds& needs) const override {
    RolloutMethod::add_needs(opened, plan, needs);
    needs.teacher = std::make_shared<const LoadPlan>(teacher_->model().plan());
  }

  bool needs_download() const override { return teacher_->model().needs_download(); }

  void read_headers(const OpenedModel& opened) override {
    const OpenedModel& teacher = teacher_->model();
    if (!teacher.tensors) teacher_->read_headers();
    if (opened.adapter || teacher.adapter) return;
    if (model_digest(teacher.plan()) != model_digest(opened.plan())) return;
    log::warning(
        "the teacher has the student's weights in the same format, so there is nothing to learn; "
        "quantize the student with --quant, or name the model that it was quantized from");
  }

  void add_settings(Settings& settings) const override {
    RolloutMethod::add_settings(settings);
    settings.emplace_back("teacher", teacher_->digest());
  }

  std::unique_ptr<Objective> objective() const override {
    return std::make_unique<DivergenceObjective>(*options().beta, options().temperature);
  }

  std::unique_ptr<BatchSource> batch_source(const MethodContext& context) override {
    teacher_->set_placement(context.memory.teacher_placement);
    context.runner.set_teacher(
        ranks::load_teacher(*teacher_, context.decoder, *context.opened.backend));
    return RolloutMethod::batch_source(context);
  }

 private:
  TeacherSource teacher_source(const OpenedModel& student) const {
    const TrainOptions& given = options();
    const bool is_student = given.teacher_model_name_or_path == student.name;
    return {.model = given.teacher_model_name_or_path,
            .revision = is_student && given.teacher_model_revision.empty()
                            ? student.options.revision
                            : given.teacher_model_revision,
            .quant = given.teacher_quant,
            .compute_dtype = std::string(name_of(student.policy.compute())),
            .load_format = student.options.load_format};
  }

  double scoring_passes(const PassCosts& policy) const override {
    const PassCosts teacher(teacher_->model().plan(), {}, {}, *student_->backend);
    return (teacher.layers + teacher.outputs) / (policy.layers + policy.outputs);
  }

  const OpenedModel* student_ = nullptr;
  std::optional<OpenedTeacher> teacher_;
};

}  // namespace

MethodInfo distill_method() {
  return {.name = "distill",
          .learning_rate = kSftLearningRate,
          .max_length = kWholeRows,
          .beta = 1,
          .make = make_method<Distillation>};
}

}  // namespace kbit::train
