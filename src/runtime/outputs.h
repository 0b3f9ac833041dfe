// What a pass over a training sequence gives: plain floats, on which an objective runs.
#pragma once

#include <numeric>
#include <vector>

namespace kbit::train {

enum class OutputKind {
  /// For each trained token, log softmax(logits / temperature)[token].
  token_logprobs,
  /// The logits of a score head, at the one token in the loss mask. A classifier has no other kind.
  score_logits,
  /// For each trained token, the divergence of the distribution that predicts it from the runner's
  /// teacher's. See DivergenceParams. Training needs a constant gradient.
  divergence,
};

/// The outputs that an objective asks for. Ranks send it as bytes, so it holds no pointer.
struct OutputSpec {
  OutputKind kind = OutputKind::token_logprobs;
  float temperature = 1;
  /// Whether to compute each token's entropy and mean logit too.
  bool has_statistics = false;
  /// For `divergence`, as in DivergenceParams.
  float beta = 1;
};

/// The distribution that predicts a trained token, after the temperature.
struct TokenStatistics {
  /// 1 if the token is the argmax, and otherwise 0.
  float hit = 0;
  /// These two are 0 without OutputSpec::has_statistics. The entropy is in nats.
  float entropy = 0;
  float mean_logit = 0;
};

/// The outputs of one sequence.
struct Outputs {
  /// The differentiable outputs, as the OutputKind says.
  std::vector<float> values;
  /// For `token_logprobs`, one for each of `values`. For `divergence`, they hold only the entropy.
  std::vector<TokenStatistics> statistics;

  double sum() const { return std::accumulate(values.begin(), values.end(), 0.0); }
};

/// The means of TokenStatistics over the tokens of several sequences. They are 0 without any.
class TokenMeans {
 public:
  void add(const Outputs& outputs) {
    for (const TokenStatistics& token : outputs.statistics) {
      ++tokens_;
      hits_ += token.hit;
      entropy_ += token.entropy;
      logits_ += token.mean_logit;
    }
  }

  double accuracy() const { return mean(hits_); }
  double entropy() const { return mean(entropy_); }
  double mean_logit() const { return mean(logits_); }

 private:
  double mean(double sum) const { return tokens_ > 0 ? sum / tokens_ : 0; }

  double tokens_ = 0;
  double hits_ = 0;
  double entropy_ = 0;
  double logits_ = 0;
};

/// The derivative of a loss by each of a sequence's `Outputs::values`.
using OutputGradient = std::vector<float>;

}  // namespace kbit::train
