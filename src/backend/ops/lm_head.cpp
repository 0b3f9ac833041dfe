#include "backend/ops/lm_head.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backend/ops/host_math.h"
#include "base/error.h"

namespace kbit {
namespace {

std::vector<double> log_softmax_at(std::span<const float> logits, double temperature) {
  const double top = std::ranges::max(logits);
  std::vector<double> logs;
  double total = 0;
  for (const float logit : logits)
    total += std::exp(logs.emplace_back((logit - top) / temperature));
  for (double& value : logs) value -= std::log(total);
  return logs;
}

/// log(beta · q + (1 - beta) · p), from log p and log q.
double log_mixture(double log_p, double log_q, double beta) {
  const double top = std::max(log_p, log_q);
  return top + std::log(beta * std::exp(log_q - top) + (1 - beta) * std::exp(log_p - top));
}

}  // namespace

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
    if (losses.cols() > 2) {
      double entropy = 0;
      for (const double probability : p)
        entropy -= probability > 0 ? probability * std::log(probability) : 0;
      host_losses[row][2] = static_cast<float>(entropy);
      host_losses[row][3] = static_cast<float>(std::accumulate(z[row], z[row + 1], 0.0) / z.cols());
    }
    for (TokenId id = 0; id < z.cols() && weight != 0; ++id)
      z[row][id] = static_cast<float>(weight * (p[id] - (id == target ? 1 : 0)));
  }
  z.commit();
  host_losses.commit();
}

void LmHeadOps::head_loss(const Tensor& hidden, const LmHead& head, const Tensor& targets,
                          const Tensor& losses, float weight, const Tensor& d_hidden) {
  KBIT_CHECK(head.softcap == 0);
  const Tensor values = logits(hidden, head);
  cross_entropy(values, targets, losses, weight);
  if (weight != 0) linear_backward(values, {&head.weights, 1}, d_hidden, Into::replace);
}

void LmHeadOps::divergence(const Tensor& logits, const Tensor& teacher_logits,
                           const DivergenceParams& params, const Tensor& losses, float weight) {
  const auto z = on_host(logits);
  const auto teacher = on_host(teacher_logits);
  const auto host_losses = on_host(losses);
  const double beta = params.beta;
  const bool is_mixed = beta != 0 && beta != 1;
  // The factors of KL(p ‖ m) and KL(q ‖ m), where m is p for a beta of 0, and q for a beta of 1.
  const double student_factor = is_mixed ? 1 - beta : beta;
  const double teacher_factor = is_mixed ? beta : 1 - beta;
  for (std::int64_t row = 0; row < z.rows(); ++row) {
    const std::vector<double> log_p = log_softmax_at({z[row], z[row + 1]}, params.temperature);
    const std::vector<double> log_q =
        log_softmax_at({teacher[row], teacher[row + 1]}, params.temperature);
    std::vector<double> log_m = beta == 0 ? log_p : log_q;
    double student_kl = 0;
    double teacher_kl = 0;
    double entropy = 0;
    for (size_t i = 0; i < log_p.size(); ++i) {
      if (is_mixed) log_m[i] = log_mixture(log_p[i], log_q[i], beta);
      student_kl += std::exp(log_p[i]) * (log_p[i] - log_m[i]);
      teacher_kl += std::exp(log_q[i]) * (log_q[i] - log_m[i]);
      entropy -= std::exp(log_p[i]) * log_p[i];
    }
    host_losses[row][0] =
        static_cast<float>(student_factor * student_kl + teacher_factor * teacher_kl);
    host_losses[row][1] = static_cast<float>(entropy);
    for (size_t i = 0; i < log_p.size() && weight != 0; ++i) {
      const double p = std::exp(log_p[i]);
      const double slope = beta == 0 ? p - std::exp(log_q[i])
                                     : student_factor * p * (log_p[i] - log_m[i] - student_kl);
      z[row][i] = static_cast<float>(weight * slope / params.temperature);
    }
  }
  z.commit();
  host_losses.commit();
}

}  // namespace kbit
