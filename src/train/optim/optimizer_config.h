// Parses the optimizer names and `optim_args` of transformers' Trainer.
#pragma once

#include <cstdint>
#include <string>

#include "backend/optimizer.h"
#include "kbit/train.h"

namespace kbit::train {

inline constexpr double kSftLearningRate = 2e-4;

/// An optimizer's kind and all of its hyperparameters.
struct OptimizerConfig {
  /// Throws an Error for an unknown name or argument, or a value out of range. `default_rate` is
  /// the default learning rate, of which Lion takes a quarter.
  explicit OptimizerConfig(const OptimizerOptions& options, double default_rate = kSftLearningRate);

  /// Returns the kernel's arguments for update `count` (from 1) of a tensor with 32-bit state.
  OptimizerStep step(std::int64_t count, double rate, bool decays) const;
  /// As in bitsandbytes and Trainer, small tensors and embeddings keep 32 bits.
  bool has_eight_bit_state(std::int64_t size, bool is_table) const;
  std::uint64_t state_bytes(std::int64_t size, bool is_table) const;
  /// Describes the optimizer and its arguments: "lion with 8-bit state, beta1=0.9, ...".
  std::string describe() const;

  /// The optimizer's name without its state precision and paging, such as "adamw".
  std::string family;
  UpdateRule rule = UpdateRule::adamw;
  bool is_eight_bit = false;
  bool is_paged = false;
  double learning_rate = 0;
  double loraplus_lr_ratio = 1;
  double weight_decay = 0;
  double max_grad_norm = 0;

  // Hyperparameters that the update rule does not use are 0.
  double beta1 = 0;
  double beta2 = 0;
  double beta3 = 0;
  double alpha = 0;
  double epsilon = 0;
  /// The lengths of AdEMAMix's warm-ups, in updates.
  double t_alpha = 0;
  double t_beta3 = 0;
  double momentum = 0;
  /// Adagrad's learning rate decay.
  double lr_decay = 0;
};

}  // namespace kbit::train
