// Attention in float32 without tensor cores, forward and backward, with the formulas of attention.h
// and attention_backward.cu. A warp owns one head of one token, and each lane takes one key, or for
// dK and dV one query.
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/scores.h"
#include "backend/cuda/kernels/vec8.h"

namespace kbit::cuda {
namespace {

KBIT_DEVICE float* head_at(const Rows& rows, std::int64_t row, int col = 0) {
  return reinterpret_cast<float*>(rows.at(row, col));
}

KBIT_DEVICE float head_dot(const float* x, const float* y, int dim) {
  float sum = 0;
  for (int i = 0; i < dim; ++i) sum += x[i] * y[i];
  return sum;
}

/// The thread block's part of a head's values, spread over the lanes.
class HeadSum {
 public:
  KBIT_DEVICE explicit HeadSum(int dim) : dim_(dim) {}

  KBIT_DEVICE void scale(float factor) {
    each<kPerLane>([&](int i) { values_[i] *= factor; });
  }

  /// Adds the `head` of each of the first `lanes` lanes, times its `weight`.
  KBIT_DEVICE void add(const float* head, float weight, int lanes) {
    for (int lane = 0; lane < lesser(lanes, +kWarpLanes); ++lane) {
      const float* row = shuffle(head, lane);
      const float factor = shuffle(weight, lane);
      each<kPerLane>([&](int i) {
        if (col(i) < dim_) values_[i] += factor * row[col(i)];
      });
    }
  }

  KBIT_DEVICE void store(float* target) const {
    each<kPerLane>([&](int i) {
      if (col(i) < dim_) target[col(i)] = values_[i];
    });
  }

 private:
  static constexpr int kPerLane = kSumWidth / kWarpLanes;

  KBIT_DEVICE static int col(int i) {
    return block_index().y * kSumWidth + i * kWarpLanes + lane_index();
  }

  int dim_;
  float values_[kPerLane] = {};
};

/// The query that a warp owns.
struct OwnQuery {
  int token;
  int head;

  KBIT_DEVICE explicit OwnQuery(const AttentionTask& task)
      : token(static_cast<int>(Warp::number() / task.shape.heads)),
        head(static_cast<int>(Warp::number() % task.shape.heads)) {}

  /// Calls `visit(position, distance, lanes)` with a key for each lane. The lanes from `lanes` on
  /// get the last key again, at a distance that masks it.
  template <class Visitor>
  KBIT_DEVICE void for_keys(const AttentionTask& task, const Visitor& visit) const {
    const int last = task.positions[token];
    for (int first = task.first_seen_from(last); first <= last; first += kWarpLanes) {
      const int position = first + lane_index();
      visit(lesser(position, last), last - position, last + 1 - first);
    }
  }
};

KBIT_DEVICE void float32_attention(const Float32Attention& a) {
  const OwnQuery own(a);
  if (own.token >= a.tokens) return;
  const int dim = a.shape.head_dim;
  const SequenceRows sequence = sequence_of_token(a, own.token);
  const float* query = head_at(a.x, own.token, own.head * dim);
  HeadSum sum(a.shape.value_dim());
  OnlineSoftmax top;
  float total = 0;
  own.for_keys(a, [&](int position, int distance, int lanes) {
    const std::int64_t row = a.key_row(sequence, own.head / a.group(), position);
    const float product = head_dot(query, head_at(a.cache, row), dim);
    const float score = score_of(a, product, distance, slope_of(a, own.head)).value;
    const float rescale_by = top.raise(Warp::reduce(score, Max()));
    total = total * rescale_by + top.probability(score);
    sum.scale(rescale_by);
    sum.add(head_at(a.cache, row + a.value_offset()), top.probability(score), lanes);
  });
  total = Warp::reduce(total, Sum());
  const float factor = add_sink(a, own.head, top, total);
  sum.scale(factor / total);
  sum.store(head_at(a.y, Warp::number()));
}

/// The score of one query and one key, and the gradient of its probability.
struct QueryKeyPair {
  WithDerivative score;
  float d_probability;

  KBIT_DEVICE QueryKeyPair(const BackwardTask& a, int token, int head, std::int64_t key_row,
                           int distance) {
    const int dim = a.shape.head_dim;
    const float product =
        head_dot(head_at(a.qkv, a.query_row(token, head)), head_at(a.qkv, key_row), dim);
    score = score_of(a, product, distance, slope_of(a, head));
    d_probability = head_dot(head_at(a.dy, a.dy_row(token, head)),
                             head_at(a.qkv, key_row + a.shape.kv_heads), dim);
  }

  KBIT_DEVICE float probability(SlotSummary summary) const {
    return quick_exp2(score.value - summary.lse);
  }
  KBIT_DEVICE float d_product(SlotSummary summary) const {
    return probability(summary) * (d_probability - summary.mean) * score.derivative;
  }
};

KBIT_DEVICE void float32_query_gradients(const Float32QueryGradients& a) {
  const OwnQuery own(a);
  if (own.token >= a.tokens) return;
  const SequenceRows sequence = sequence_of_token(a, own.token);
  const int kv_head = own.head / a.group();
  const auto key_row = [&](int position) {
    return a.key_row(sequence.first_row + position, kv_head);
  };

  OnlineSoftmax top;
  float total = 0;
  float mean = 0;
  own.for_keys(a, [&](int position, int distance, int) {
    const QueryKeyPair pair(a, own.token, own.head, key_row(position), distance);
    const float rescale_by = top.raise(Warp::reduce(pair.score.value, Max()));
    total = total * rescale_by + top.probability(pair.score.value);
    mean = mean * rescale_by + top.probability(pair.score.value) * pair.d_probability;
  });
  total = Warp::reduce(total, Sum());
  mean *= add_sink(a, own.head, top, total);
  const SlotSummary summary{top.log_of(total), Warp::reduce(mean, Sum()) / total};
  const int slot = (own.token - sequence.first_row) * a.group() + own.head % a.group();
  if (lane_index() == 0 && block_index().y == 0) a.summaries_of(sequence, kv_head)[slot] = summary;

  HeadSum sum(a.shape.head_dim);
  own.for_keys(a, [&](int position, int distance, int lanes) {
    const QueryKeyPair pair(a, own.token, own.head, key_row(position), distance);
    sum.add(head_at(a.qkv, key_row(position)), pair.d_product(summary), lanes);
  });
  sum.store(head_at(a.dx, a.query_row(own.token, own.head)));
}

KBIT_DEVICE void float32_key_gradients(const Float32KeyGradients& a) {
  const auto key_token = static_cast<int>(Warp::number() / a.shape.kv_heads);
  const auto kv_head = static_cast<int>(Warp::number() % a.shape.kv_heads);
  if (key_token >= a.tokens) return;
  const SequenceRows sequence = sequence_of_token(a, key_token);
  const std::int64_t key_row = a.key_row(key_token, kv_head);
  const int position = key_token - sequence.first_row;
  const int later = sequence.rows - position;
  const int end = (position + (a.window != 0 ? lesser(a.window, later) : later)) * a.group();

  HeadSum d_key(a.shape.head_dim);
  HeadSum d_value(a.shape.head_dim);
  for (int first = position * a.group(); first < end; first += kWarpLanes) {
    const int slot = lesser(first + lane_index(), end - 1);
    const int token = sequence.first_row + slot / a.group();
    const int head = kv_head * a.group() + slot % a.group();
    const QueryKeyPair pair(a, token, head, key_row, token - key_token);
    const SlotSummary summary = a.summaries_of(sequence, kv_head)[slot];
    d_key.add(head_at(a.qkv, a.query_row(token, head)), pair.d_product(summary), end - first);
    d_value.add(head_at(a.dy, a.dy_row(token, head)), pair.probability(summary), end - first);
  }
  d_key.store(head_at(a.dx, key_row));
  d_value.store(head_at(a.dx, key_row + a.shape.kv_heads));
}

}  // namespace

void add_float32_attention_kernels(KernelTable& table) {
  add_kernel<float32_attention>(table);
  add_kernel<float32_query_gradients>(table);
  add_kernel<float32_key_gradients>(table);
}

}  // namespace kbit::cuda
