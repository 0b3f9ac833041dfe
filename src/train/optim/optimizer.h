#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "model/adapter/peft_adapter.h"
#include "train/optim/optimizer_config.h"
#include "train/optim/paged_file.h"

namespace kbit::train {

/// Updates parameters from their gradients, and holds the state that this takes.
class Optimizer {
 public:
  /// About the most that a paged optimizer holds in memory.
  static constexpr std::uint64_t kPagedResidentBytes = 6 << 20;

  /// Unless the device pages by itself, paged state goes into `folder`, as PagedFile has it.
  Optimizer(Backend& backend, OptimizerConfig config, std::span<const NamedParameter> parameters,
            const fs::path& folder);

  /// The length of all gradients together.
  double gradient_norm() const;
  /// Clips the gradients, which have that `norm`, makes update number `count` (from 1), and clears
  /// them.
  void step(std::int64_t count, double rate, double norm);
  void clear_gradients() const;
  /// False too if they are so large that their squares overflow.
  bool parameters_are_finite() const;

  /// The same bytes, paged or not.
  void save(const fs::path& file);
  void restore(const fs::path& file);

 private:
  struct Slot {
    NamedParameter parameter;
    bool is_eight_bit;
    std::int64_t rows;
    std::int64_t row_bytes;
    /// The state is in the tensor, or else at that place in the paged file.
    Tensor state;
    std::uint64_t offset;
  };

  /// Calls `visit(first_row, rows)` with the slot's state on the device, a part at a time.
  template <class Visitor>
  void for_each_part(const Slot& slot, const Visitor& visit);

  Backend& backend_;
  OptimizerConfig config_;
  std::vector<Slot> slots_;
  std::optional<PagedFile> pages_;
};

}  // namespace kbit::train
