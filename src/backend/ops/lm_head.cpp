#include "backend/ops/lm_head.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/ops/host_math.h"
#include "base/error.h"

namespace kbit {

Tensor LmHeadOps::select_tokens(const Tensor& hidden, const LmHead& head,
                                std::span<const SampleRequest> requests) {
  return sample(logits(hidden, head), requests);
}

void LmHeadOps::cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses,
                              float weight) {
  const auto z = on_host(logits);
  const auto ids = on_host<TokenId>(targets);
  const auto host_losses = on_host(losses);
  for (std::int64_t row = 0; row < z.rows(); ++row) {
    const std::vector<double> p = host_math::softmax({z[row], z[row + 1]});
    const TokenId target = *ids[row];
    host_losses[row][0] = static_cast<float>(-std::log(p[target]));
    host_losses[row][1] = std::max_element(z[row], z[row + 1]) == z[row] + target ? 1 : 0;
    for (TokenId id = 0; id < z.cols() && weight != 0; ++id)
      z[row][id] = static_cast<float>(weight * (p[id] - (id == target ? 1 : 0)));
  }
  z.commit();
  host_losses.commit();
}

void LmHeadOps::head_loss(const Tensor& hidden, const LmHead& head, const Tensor& targets,
                          const Tensor& losses, float weight, const Tensor& d_hidden) {
  KBIT_CHECK(head.softcap == 0 && weight != 0);
  const Tensor values = logits(hidden, head);
  cross_entropy(values, targets, losses, weight);
  linear_backward(values, {&head.weights, 1}, d_hidden, Into::replace);
}

}  // namespace kbit
