// Fits training into a memory budget, before anything is loaded.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "kbit/train.h"
#include "model/loading/plan.h"
#include "runtime/micro_batch_runner.h"
#include "train/online/rollout_memory.h"

namespace kbit::train {

struct MemoryNeeds {
  // These five sizes are in bytes.
  std::uint64_t data = 0;
  /// The KV cache for generating from the eval prompts.
  std::uint64_t eval_kv_cache = 0;
  std::uint64_t adapter = 0;
  std::uint64_t optimizer = 0;
  /// The weights of reward models, with their KV caches and forward passes.
  std::uint64_t reward_models = 0;
  AdapterShape shape;
  /// In distillation, the teacher's plan.
  std::shared_ptr<const LoadPlan> teacher;
  /// The size of the largest per-device batch.
  int tokens = 0;
  int rows = 0;
  /// No micro-batch can have fewer tokens than this.
  int longest_row = 0;
  bool shares_prompts = false;
  /// Whether the method needs the policy as the run began.
  bool has_reference = false;
  /// Set if the method samples completions.
  std::optional<RolloutNeeds> rollouts;
  /// The number of layers with activation checkpointing. If unset, the plan chooses it.
  std::optional<int> checkpointed_layers;
  /// Whether a GPU moves the inputs of those layers to host memory.
  bool offloads_activations = false;

  /// What is in host memory on any device: the data, and snapshots of the policy.
  std::uint64_t host_bytes() const;
};

/// Checkpoints the activations of as few layers as the budget allows, and splits micro-batches only
/// if that is not enough. If nothing fits, it gives the smallest plan.
TrainingMemory plan_training_memory(const LoadPlan& model, const Backend& backend,
                                    const MemoryNeeds& needs, const Choice<std::uint64_t>& budget);

/// Describes the plan: "1.2 GB of 15 GB (the memory available now): weights ...".
std::string describe(const TrainingMemory& memory);

}  // namespace kbit::train
