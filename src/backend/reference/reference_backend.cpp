#include "backend/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <tuple>

#include "backend/reference/plain_math.h"
#include "base/error.h"
#include "base/pages.h"

namespace kbit {

using plain::activated, plain::capped, plain::dot, plain::PlainMatrix, plain::softmax;

namespace {

// [blocks * kKvBlockTokens, keys then values]
struct ReferenceKvCache final : KvCache {
  ReferenceKvCache(const AttentionShape& shape, size_t bytes, bool rounds = false)
      : KvCache(shape), memory(bytes, Pages::Size::small), is_int8(rounds) {}

  float* slot(const std::int32_t* block_table, int position) const {
    const std::int64_t index =
        block_table[position / kKvBlockTokens] * kKvBlockTokens + position % kKvBlockTokens;
    return reinterpret_cast<float*>(memory.data()) + index * 2 * shape().kv_width();
  }

  Pages memory;
  bool is_int8;
};

void round_to_int8(std::span<float> head) {
  float largest = 0;
  for (const float value : head) largest = std::max(largest, std::abs(value));
  if (largest == 0) return;
  for (float& value : head) value = std::nearbyint(value * (127 / largest)) * (largest / 127);
}

void round_factors(std::span<float> values, Compute compute) {
  const DType dtype = operand_type(compute);
  std::vector<std::byte> narrow(values.size() * size_of(dtype));
  convert(values.data(), DType::float32, narrow.data(), dtype, values.size());
  convert(narrow.data(), dtype, values.data(), DType::float32, values.size());
}

/// A token's values as a product with such a matrix sees them.
std::vector<float> as_input(std::span<const float> x, const MatrixFormat& format) {
  std::vector<float> seen(x.begin(), x.end());
  if (!format.is_llm_int8()) {
    round_factors(seen, format.compute);
    return seen;
  }
  std::vector<std::int8_t> codes(x.size());
  const float scale = quant::quantize_row(x, format.outlier_threshold, codes.data());
  for (size_t i = 0; i < x.size(); ++i) {
    if (!quant::is_outlier(x[i], format.outlier_threshold)) {
      seen[i] = static_cast<float>(codes[i]) * scale * quant::kActivationStep;
    }
  }
  return seen;
}

void normalize_row(const float* x, const Norm& norm, float* y) {
  const std::int64_t count = norm.weight.cols();
  const auto size = static_cast<double>(count);
  const double mean = norm.bias ? std::accumulate(x, x + count, 0.0) / size : 0;
  double squares = 0;
  for (std::int64_t i = 0; i < count; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const double spread = std::sqrt(squares / size + norm.epsilon);
  for (std::int64_t i = 0; i < count; ++i) {
    y[i] = static_cast<float>((x[i] - mean) / spread * norm.weight.data<float>()[i] +
                              (norm.bias ? norm.bias.data<float>()[i] : 0));
  }
}

// The least score that top-k, top-p and min-p keep.
double least_kept(std::vector<double> scores, const SamplingParams& sampling) {
  std::ranges::sort(scores, std::greater());
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(scores)) {
    std::erase_if(scores, [least = scores[sampling.top_k - 1]](double s) { return s < least; });
  }
  const std::vector<double> shares = softmax(scores);
  size_t kept = 1;
  for (double mass = shares[0]; kept < shares.size(); mass += shares[kept++]) {
    if (sampling.top_p < 1 && mass >= sampling.top_p) break;
    if (shares[kept] < sampling.min_p * shares[0]) break;
  }
  return scores[kept - 1];
}

TokenId sample_row(std::span<const float> logits, const SampleRequest& request) {
  const SamplingParams& sampling = request.sampling;
  std::vector<double> scores(logits.begin(), logits.end());
  for (const TokenId id : request.history) {
    scores[id] = penalized(logits[id], sampling.repetition_penalty);
  }
  if (std::ranges::any_of(scores, [](double s) { return std::isnan(s); }) ||
      !std::isfinite(std::ranges::max(scores))) {
    return kNoToken;
  }
  if (sampling.temperature > 0) {
    for (double& score : scores) score /= sampling.temperature;
    const double least = least_kept(scores, sampling);
    for (TokenId id = 0; id < std::ssize(scores); ++id) {
      scores[id] += scores[id] < least ? -HUGE_VAL : gumbel(token_noise(noise_key(request), id));
    }
  }
  return static_cast<TokenId>(std::ranges::max_element(scores) - scores.begin());
}

}  // namespace

double ReferenceBackend::measure_bandwidth() {
  throw error("the reference device is for checking results, not for timing")
      .cure("use --device cpu");
}

void ReferenceBackend::quantize(WeightSource& source, quant::FourBitMatrix& matrix) {
  matrix.reshape(source.rows(), source.cols());
  const int block_size = matrix.block_size;
  source.for_each_band(source.rows_per_whole_blocks(block_size), [&](auto row, HostMatrix band) {
    std::vector<float> weights(band.rows * band.cols);
    convert(band.data, band.dtype, weights.data(), DType::float32, weights.size());
    quant::quantize_blocks(weights, quant::code_book(matrix.storage), block_size,
                           &matrix.codes[row * band.cols / 2],
                           &matrix.scales[row * band.cols / block_size]);
  });
}

void ReferenceBackend::quantize(WeightSource& source, quant::Int8Matrix& matrix) {
  matrix.reshape(source.rows(), source.cols());
  std::vector<float> weights(matrix.cols);
  source.for_each_band(1, [&](std::int64_t first, HostMatrix band) {
    for (std::int64_t row = first; row < first + band.rows; ++row) {
      convert(band.row(row - first), band.dtype, weights.data(), DType::float32, weights.size());
      matrix.scales[row] = quant::quantize_row(weights, 0, &matrix.codes[row * matrix.cols]);
    }
  });
}

std::shared_ptr<const Matrix> ReferenceBackend::pack(const MatrixFormat& format,
                                                     WeightSource& source) {
  auto matrix = std::make_shared<PlainMatrix>(format);
  source.for_each_band(1, [&](auto row, HostMatrix band) {
    convert(band.data, band.dtype, &matrix->values[row * band.cols], DType::float32,
            band.rows * band.cols);
  });
  round_factors(matrix->values, format.compute);
  return matrix;
}

std::shared_ptr<const Matrix> ReferenceBackend::pack(const MatrixFormat& format,
                                                     const quant::FourBitMatrix& source,
                                                     std::int64_t first_row) {
  auto matrix = std::make_shared<PlainMatrix>(format);
  quant::dequantize(source, first_row * source.cols, matrix->values);
  round_factors(matrix->values, format.compute);
  return matrix;
}

std::shared_ptr<const Matrix> ReferenceBackend::pack(const MatrixFormat& format,
                                                     const quant::Int8Matrix& source,
                                                     std::int64_t first_row) {
  auto matrix = std::make_shared<PlainMatrix>(format);
  for (std::int64_t row = 0; row < format.rows; ++row) {
    quant::dequantize_row(source, first_row + row,
                          std::span(matrix->values).subspan(row * source.cols));
  }
  return matrix;
}

std::uint64_t ReferenceBackend::packed_bytes(const MatrixFormat& format) const {
  return format.rows * format.cols * sizeof(float);
}

std::unique_ptr<KvCache> ReferenceBackend::make_kv_cache(const AttentionShape& shape,
                                                         Compute compute, int blocks) {
  return std::make_unique<ReferenceKvCache>(shape, blocks * kv_block_bytes(shape, compute));
}

std::uint64_t ReferenceBackend::kv_block_bytes(const AttentionShape& shape,
                                               Compute /*compute*/) const {
  return shape.kv_width() * 2 * kKvBlockTokens * sizeof(float);
}

std::unique_ptr<KvCache> ReferenceBackend::make_int8_kv_cache(const AttentionShape& shape,
                                                              int blocks) {
  return std::make_unique<ReferenceKvCache>(shape, blocks * int8_kv_block_bytes(shape), true);
}

std::uint64_t ReferenceBackend::int8_kv_block_bytes(const AttentionShape& shape) const {
  return kv_block_bytes(shape, Compute::float32);
}

Tensor ReferenceBackend::scale_add(const Tensor& x, float factor, const Tensor& other) {
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  for (std::int64_t i = 0; i < x.rows() * x.cols(); ++i) {
    y.data<float>()[i] = x.data<float>()[i] * factor +
                         (other ? other.data<float>()[i % (other.rows() * other.cols())] : 0);
  }
  return y;
}

Tensor ReferenceBackend::normalize(const Tensor& x, const Norm& norm) {
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  for (std::int64_t row = 0; row < x.rows(); ++row) {
    normalize_row(x.data<float>(row), norm, y.data<float>(row));
  }
  return y;
}

Tensor ReferenceBackend::linear(const Tensor& x, std::span<const Weights> group,
                                const LinearOptions& options) {
  Tensor y = temporary(DType::float32, x.rows(), linear_width(x, group, options));
  const Tensor input = options.norm != nullptr ? normalize(x, *options.norm) : x;
  for (std::int64_t row = 0; row < x.rows(); ++row) {
    std::vector<double> products;
    for (const auto& [matrix, bias, gain] : group) {
      const std::vector<float>& w = static_cast<const PlainMatrix&>(*matrix).values;
      const auto seen =
          as_input({input.data<float>(row), input.data<float>(row + 1)}, matrix->format());
      for (std::int64_t n = 0; n < matrix->rows(); ++n) {
        products.push_back(dot(seen.data(), &w[n * x.cols()], x.cols()) *
                               (gain ? gain.data<float>()[n] : 1) +
                           (bias ? bias.data<float>()[n] : 0));
      }
    }
    for (std::int64_t n = 0; n < y.cols(); ++n) {
      double value = activated(options.activation, products[n]);
      if (options.gated) value *= products[y.cols() + n];
      value = capped(value, options.softcap);
      if (options.residual) value += options.residual.data<float>(row)[n];
      y.data<float>(row)[n] = static_cast<float>(value);
    }
  }
  return y;
}

void ReferenceBackend::qk_norm(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                               const Norm& keys) {
  for (std::int64_t row = 0; row < qkv.rows(); ++row) {
    for (std::int64_t head = 0; head < shape.heads + shape.kv_heads; ++head) {
      float* x = qkv.data<float>(row) + head * shape.head_dim;
      normalize_row(x, head < shape.heads ? queries : keys, x);
    }
  }
}

void ReferenceBackend::apply_rope(const Tensor& qkv, const AttentionShape& shape,
                                  const Tensor& table, RopeStyle style, RopeDirection direction) {
  const std::int64_t pairs = table.cols() / 2;
  for (std::int64_t row = 0; row < qkv.rows(); ++row) {
    const float* cos = table.data<float>(row);
    const float* sin = cos + pairs;
    for (std::int64_t head = 0; head < shape.heads + shape.kv_heads; ++head) {
      float* x = qkv.data<float>(row) + head * shape.head_dim;
      for (std::int64_t i = 0; i < pairs; ++i) {
        float& a = x[style == RopeStyle::neox ? i : 2 * i];
        float& b = x[style == RopeStyle::neox ? i + pairs : 2 * i + 1];
        const float sine = direction == RopeDirection::forward ? sin[i] : -sin[i];
        std::tie(a, b) = std::pair(a * cos[i] - b * sine, b * cos[i] + a * sine);
      }
    }
  }
}

Tensor ReferenceBackend::attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                                   const AttentionParams& params) {
  const auto& store = static_cast<const ReferenceKvCache&>(cache);
  const AttentionShape& shape = cache.shape();
  const std::int64_t d = shape.head_dim;
  Tensor y = temporary(DType::float32, qkv.rows(), shape.query_width());

  const auto attend = [&](int row, std::int64_t head, const std::int32_t* block_table,
                          int position) {
    const std::int64_t key = head / (shape.heads / shape.kv_heads) * d;
    const int first = params.window == 0 ? 0 : std::max(0, position + 1 - params.window);
    const double slope = params.slopes ? params.slopes.data<float>()[head] : 0;
    std::vector<double> scores;
    for (int j = first; j <= position; ++j) {
      const double product =
          dot(qkv.data<float>(row) + head * d, store.slot(block_table, j) + key, d);
      scores.push_back(capped(params.scale * product, params.softcap) - slope * (position - j));
    }
    const std::vector<double> shares = softmax(scores);
    for (std::int64_t i = 0; i < d; ++i) {
      double sum = 0;
      for (int j = first; j <= position; ++j) {
        sum += shares[j - first] * store.slot(block_table, j)[shape.kv_width() + key + i];
      }
      y.data<float>(row)[head * d + i] = static_cast<float>(sum);
    }
  };

  for (const SequenceRows& sequence :
       std::span(layout.sequences.data<SequenceRows>(), layout.sequences.rows())) {
    const std::int32_t* block_table = layout.block_table.data<std::int32_t>(sequence.table_start);
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const int position = *layout.positions.data<std::int32_t>(row);
      std::copy_n(qkv.data<float>(row) + shape.query_width(), 2 * shape.kv_width(),
                  store.slot(block_table, position));
      for (int head = 0; store.is_int8 && head < 2 * shape.kv_heads; ++head)
        round_to_int8({store.slot(block_table, position) + head * d, static_cast<size_t>(d)});
      for (int head = 0; head < shape.heads; ++head) attend(row, head, block_table, position);
    }
  }
  return y;
}

Routing ReferenceBackend::moe_route(const Tensor& logits, int top_k, bool renormalize) {
  Routing routing{temporary(DType::int32, logits.rows(), top_k),
                  temporary(DType::float32, logits.rows(), top_k)};
  for (std::int64_t row = 0; row < logits.rows(); ++row) {
    const float* z = logits.data<float>(row);
    const std::vector<double> shares = softmax({z, z + logits.cols()});
    std::vector<int> order(logits.cols());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](int i) { return std::isnan(z[i]) ? HUGE_VALF : z[i]; });
    double total = 0;
    for (int i = 0; i < top_k; ++i) total += shares[order[i]];
    for (int i = 0; i < top_k; ++i) {
      routing.experts.data<std::int32_t>(row)[i] = order[i];
      routing.weights.data<float>(row)[i] =
          static_cast<float>(shares[order[i]] / (renormalize ? total : 1));
    }
  }
  return routing;
}

Tensor ReferenceBackend::grouped_linear(const Tensor& x, const Tensor& choices,
                                        std::span<const std::vector<Weights>> groups,
                                        const LinearOptions& options) {
  KBIT_CHECK(!options.residual);
  Tensor y = temporary(DType::float32, choices.rows() * choices.cols(),
                       linear_width(x, groups[0], options));
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    const Tensor input = x.slice(row / (y.rows() / x.rows()), 1);
    read(linear(input, groups[choices.data<std::int32_t>()[row]], options), y.data<float>(row));
  }
  return y;
}

Tensor ReferenceBackend::moe_combine(const Tensor& y, const Tensor& shares,
                                     const Tensor& residual) {
  Tensor mixed = temporary(DType::float32, shares.rows(), y.cols());
  for (std::int64_t row = 0; row < mixed.rows(); ++row) {
    for (std::int64_t i = 0; i < y.cols(); ++i) {
      double sum = residual ? residual.data<float>(row)[i] : 0;
      for (std::int64_t k = 0; k < shares.cols(); ++k) {
        sum += shares.data<float>(row)[k] * y.data<float>(row * shares.cols() + k)[i];
      }
      mixed.data<float>(row)[i] = static_cast<float>(sum);
    }
  }
  return mixed;
}

Tensor ReferenceBackend::sample(const Tensor& logits, std::span<const SampleRequest> requests) {
  Tensor ids = temporary(DType::int32, logits.rows(), 1);
  for (std::int64_t row = 0; row < logits.rows(); ++row) {
    *ids.data<TokenId>(row) =
        sample_row({logits.data<float>(row), logits.data<float>(row + 1)}, requests[row]);
  }
  return ids;
}

void ReferenceBackend::cross_entropy(const Tensor& logits, const Tensor& targets,
                                     const Tensor& losses, float weight) {
  for (std::int64_t row = 0; row < logits.rows(); ++row) {
    const auto shares = softmax({logits.data<float>(row), logits.data<float>(row + 1)});
    const TokenId target = *targets.data<TokenId>(row);
    *losses.data<float>(row) = static_cast<float>(-std::log(shares[target]));
    const float* z = logits.data<float>(row);
    losses.data<float>(row)[1] = std::max_element(z, z + logits.cols()) == z + target ? 1 : 0;
    for (TokenId id = 0; id < logits.cols() && weight != 0; ++id) {
      logits.data<float>(row)[id] =
          static_cast<float>(weight * (shares[id] - (id == target ? 1 : 0)));
    }
  }
}

}  // namespace kbit
