// Mixture of experts (MoE): top-k routing, the grouped matmul with its LoRA updates, and combining
// the experts' outputs.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "backend/moe.h"
#include "backend/ops/linear.h"

namespace kbit {

class MoeOps : public virtual LinearOps {
 public:
  virtual Routing moe_route(const Tensor& logits, const RouterParams& params,
                            const RouterTensors& tensors);
  /// `dy` is the gradient of the routing weights. The choice of experts has none.
  virtual Tensor moe_route_backward(const Tensor& logits, const RouterParams& params,
                                    const Routing& routing, const Tensor& dy);

  /// As `linear` without a residual, with one row for each entry of `choices`, computed by the
  /// group of that number. All groups have the same shapes. `x` has a row for each entry of
  /// `choices`, or one for each of its rows.
  virtual Tensor grouped_linear(const Tensor& x, const Tensor& choices,
                                std::span<const std::vector<Weights>> groups,
                                const LinearOptions& options);
  /// Adds the chosen experts' updates to `y`, a result of `grouped_linear` without options. Columns
  /// of `x` beyond the factors' inputs are ignored.
  virtual void add_grouped_lora(const Tensor& x, const Tensor& choices,
                                std::span<const GroupedLora> updates, const Tensor& y);
  /// The backward pass of those two. It adds to the gradients of the factors, for which it needs
  /// `x`. It returns the gradient of an input of `input_rows` rows, or nothing if that is 0.
  virtual Tensor grouped_linear_backward(const Tensor& dy, const Tensor& choices,
                                         std::span<const std::vector<Weights>> groups,
                                         std::span<const GroupedLora> updates, const Tensor& x,
                                         std::int64_t input_rows);

  /// The columns of `y` alternate between the gate and the up projection.
  virtual Tensor clamped_swiglu(const Tensor& y, const ClampedSwiglu& params);
  virtual Tensor clamped_swiglu_backward(const Tensor& y, const ClampedSwiglu& params,
                                         const Tensor& dy);

  /// Sums each token's `top_k` rows of `y`, times its routing `weights`, and adds its `residual`,
  /// which may be absent.
  virtual Tensor moe_combine(const Tensor& y, const Tensor& weights, const Tensor& residual);
  /// Returns the gradients of `y` and of `weights`.
  virtual std::pair<Tensor, Tensor> moe_combine_backward(const Tensor& y, const Tensor& weights,
                                                         const Tensor& dy);

 protected:
  /// The run of one expert among entries that are sorted by expert.
  struct ExpertRun {
    int expert;
    std::int64_t first;
    std::int64_t count;
  };
  /// `worker` is the back end to compute on. It can read and write this back end's tensors.
  using ExpertTask = std::function<void(LinearOps& worker, const ExpertRun& run)>;

  /// Calls `task` for each run, on this back end. One with a thread pool overrides this, to run
  /// several experts at once.
  virtual void for_each_expert(std::span<const ExpertRun> runs, const ExpertTask& task);

 private:
  /// Sorts the entries of `choices` by expert, and fills `runs_`. Returns two columns: each sorted
  /// entry's number, and its row in an input of `input_rows` rows.
  std::pair<Tensor, Tensor> sort_by_expert(const Tensor& choices, std::int64_t experts,
                                           std::int64_t input_rows);

  // Scratch space that is kept between calls, so that a decode step allocates nothing.
  std::vector<ExpertRun> runs_;
  std::vector<std::int64_t> next_places_;
};

}  // namespace kbit
