#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "model/adapter/peft_adapter.h"
#include "train/optim/optimizer_config.h"
#include "train/optim/paged_file.h"

namespace kbit::train {

/// Updates parameters from their gradients, and owns the optimizer state.
class Optimizer {
 public:
  /// The approximate resident memory of a paged optimizer's state.
  static constexpr std::uint64_t kPagedResidentBytes = 6 << 20;

  /// Paged state goes into a PagedFile in `folder`, unless the device has managed memory.
  Optimizer(Backend& backend, OptimizerConfig config, std::span<const NamedParameter> parameters,
            const fs::path& folder);

  /// Returns the global L2 norm of the gradients.
  double gradient_norm() const;
  /// Clips the gradients, whose norm is `norm`, applies update number `count` (from 1) at the
  /// learning rate `rate`, and zeroes the gradients.
  void step(std::int64_t count, double rate, double norm);
  void clear_gradients() const;
  /// Also returns false if the parameters are so large that their squares overflow.
  bool parameters_are_finite() const;

  /// The file is identical whether or not the state is paged.
  void save(const fs::path& file);
  void restore(const fs::path& file);

 private:
  struct Slot {
    NamedParameter parameter;
    bool is_eight_bit;
    std::int64_t rows;
    std::int64_t row_bytes;
    /// The state is in `state`, or else at `offset` in the paged file.
    Tensor state;
    std::uint64_t offset;
  };

  /// Calls `visit(first_row, chunk)` for each chunk of the slot's state, placed on the device.
  template <class Visitor>
  void for_each_chunk(const Slot& slot, const Visitor& visit);

  Backend& backend_;
  OptimizerConfig config_;
  std::vector<Slot> slots_;
  std::optional<PagedFile> pages_;
};

}  // namespace kbit::train
