#include "train/placement.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "model/loading/placement.h"
#include "runtime/placement_search.h"
#include "runtime/ranks/worker_group.h"

namespace kbit::train {
namespace {

class TrainingPlacer {
 public:
  TrainingPlacer(const OpenedModel& opened, LoadPlan& model, const MemoryNeeds& needs)
      : backend_(*opened.backend),
        model_(model),
        needs_(needs),
        budget_(opened.budget()),
        host_budget_(opened.host_budget()),
        may_use_host_(!backend_.capabilities().host_memory &&
                      ranks::count_ranks(opened.options, opened.data_parallel_size) == 1) {
    const std::vector<Placement> own = allowed_placements(opened);
    std::vector<Placement> teachers{Placement()};
    if (needs.teacher && may_use_host_) {
      needs_.teacher = teacher_ = std::make_shared<LoadPlan>(*needs.teacher);
      teachers = allowed_placements({}, teacher_->spec);
    }
    // A step reads the teacher's weights once, and the model's three times.
    for (const Placement& teacher : teachers) choices_.push_back({own.front(), teacher});
    for (size_t i = 1; i < own.size(); ++i) choices_.push_back({own[i], teachers.back()});
  }

  TrainingMemory choose() {
    TrainingMemory memory = plan(0, needs_, budget_);
    if (memory.fits() || !may_use_host_) return memory;
    MemoryNeeds offloading = needs_;
    offloading.offloads_activations = needs_.checkpointed_layers != 0;
    memory = plan(0, offloading, budget_);
    if (memory.fits() || choices_.size() == 1) return memory;

    // Each micro-batch streams all offloaded weights, which so many tokens hide behind their work.
    constexpr int kHidingTokens = 4096;
    const int large = std::max(needs_.longest_row, std::min(needs_.tokens, kHidingTokens));
    size_t last = choices_.size() - 1;
    for (const int tokens : {large, needs_.longest_row}) {
      for (const Choice<std::uint64_t>& room : {with_headroom(budget_), budget_}) {
        for (const MemoryNeeds* needs : {&needs_, &offloading}) {
          const size_t index = first_with_room(*needs, tokens, room);
          if (index == choices_.size()) continue;
          memory = plan(last = index, *needs, room);
          memory.budget = budget_;
          if (memory.fits()) return memory;
        }
      }
    }
    return plan(last, offloading, budget_);
  }

 private:
  struct Candidate {
    Placement model;
    Placement teacher;
  };

  /// The first choice under which the GPU has room for micro-batches of `tokens`.
  size_t first_with_room(MemoryNeeds needs, int tokens, const Choice<std::uint64_t>& room) {
    needs.tokens = tokens;
    needs.checkpointed_layers = needs.checkpointed_layers.value_or(model_.spec.layers.size());
    return first_fitting(choices_.size(), [&](size_t index) {
      const TrainingMemory memory = plan_on_device(index, needs, room);
      return memory.fits() && memory.pass_tokens == tokens;
    });
  }

  TrainingMemory plan_on_device(size_t index, MemoryNeeds needs,
                                const Choice<std::uint64_t>& room) {
    const Candidate& choice = choices_[index];
    place(model_, choice.model);
    if (teacher_) place(*teacher_, choice.teacher);
    // An offloaded matrix is not fused with its adapter.
    needs.shape.is_unfused = needs.shape.is_unfused || choice.model.is_split();
    TrainingMemory memory = plan_training_memory(model_, backend_, needs, room);
    memory.teacher_placement = choice.teacher;
    return memory;
  }

  TrainingMemory plan(size_t index, const MemoryNeeds& needs, const Choice<std::uint64_t>& room) {
    TrainingMemory memory = plan_on_device(index, needs, room);
    if (backend_.capabilities().host_memory) return memory;
    LoadOptions options;
    options.max_num_batched_tokens = memory.pass_tokens;
    HostMemory& host = memory.host = plan_host_memory(model_, backend_, options, host_budget_);
    const std::uint64_t teacher = teacher_ ? offloaded_bytes(*teacher_, backend_) : 0;
    if (needs.offloads_activations) {
      host.activations =
          sizeof(float) * memory.pass_tokens * model_.spec.hidden_size * memory.recomputed_layers;
    }
    host.weights += teacher;
    host.total += teacher + host.activations + needs.host_bytes();
    return memory;
  }

  const Backend& backend_;
  LoadPlan& model_;
  MemoryNeeds needs_;
  std::shared_ptr<LoadPlan> teacher_;
  Choice<std::uint64_t> budget_;
  Choice<std::uint64_t> host_budget_;
  bool may_use_host_;
  /// Each has more on the host than the one before.
  std::vector<Candidate> choices_;
};

}  // namespace

TrainingMemory place_for_training(const OpenedModel& opened, LoadPlan& model,
                                  const MemoryNeeds& needs) {
  return TrainingPlacer(opened, model, needs).choose();
}

}  // namespace kbit::train
