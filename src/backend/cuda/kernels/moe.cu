#include "backend/cuda/kernels/moe.h"
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/vec8.h"

namespace kbit::cuda {
namespace {

KBIT_DEVICE float sigmoid_of(float x) {
  return 1 / (1 + expf(-x));
}

/// What experts are ranked by. NaN counts as the largest, so that it reaches the result.
KBIT_DEVICE float router_key(const MoeRoute& a, const float* z, int expert) {
  float key = z[expert];
  if (a.is_sigmoid)
    key = sigmoid_of(key) + (a.selection_bias != nullptr ? a.selection_bias[expert] : 0);
  return is_nan(key) ? HUGE_VALF : key;
}

/// The sigmoid, or else the numerator of the softmax relative to the logit `top`.
KBIT_DEVICE float router_score(const MoeRoute& a, float logit, float top) {
  return a.is_sigmoid ? sigmoid_of(logit) : expf(logit - top);
}

/// Returns a bit for each group of experts that may be chosen from. Each lane ranks one group.
KBIT_DEVICE std::uint32_t top_group_mask(const MoeRoute& a, const float* z) {
  if (a.top_groups >= a.groups) return ~0U;
  const int size = a.experts / a.groups;
  bool is_candidate = lane_index() < a.groups;
  float first = -HUGE_VALF;
  float second = -HUGE_VALF;
  for (int i = 0; is_candidate && i < size; ++i) {
    const float key = router_key(a, z, lane_index() * size + i);
    second = fmaxf(second, fminf(first, key));
    first = fmaxf(first, key);
  }
  std::uint32_t mask = 0;
  for (int k = 0; k < a.top_groups; ++k) {
    Ranked<float> own{-HUGE_VALF, kWarpLanes};
    if (is_candidate) own = {fmaxf(first + second, -HUGE_VALF), lane_index()};
    const int best = Warp::reduce(own, ArgMax()).index;
    mask |= 1U << best;
    is_candidate = is_candidate && best != lane_index();
  }
  return mask;
}

KBIT_DEVICE void moe_route(const MoeRoute& a) {
  const std::int64_t token = Warp::number();
  if (token >= a.tokens) return;
  const float* z = a.logits + token * a.experts;
  std::int32_t* choices = a.choices + token * a.top_k;
  float* weights = a.weights + token * a.top_k;
  const std::uint32_t groups = top_group_mask(a, z);
  const int group_size = a.experts / a.groups;
  Ranked<float> last{HUGE_VALF, -1};
  float top = 0;
  float total = 0;
  for (int k = 0; k < a.top_k; ++k) {
    Ranked<float> best{-HUGE_VALF, a.experts};
    for (int expert = lane_index(); expert < a.experts; expert += kWarpLanes) {
      if (groups != ~0U && ((groups >> (expert / group_size)) & 1U) == 0) continue;
      const float key = router_key(a, z, expert);
      if (key < last.score || (key == last.score && expert > last.index))
        best = ArgMax()(best, {key, expert});
    }
    last = Warp::reduce(best, ArgMax());
    if (k == 0) top = z[last.index];
    const float weight = router_score(a, z[last.index], top);
    total += weight;
    if (lane_index() != k % kWarpLanes) continue;
    choices[k] = last.index;
    weights[k] = weight;
  }
  if (a.renormalize) {
    total += a.epsilon;
  } else if (a.is_sigmoid) {
    total = 1;
  } else {
    total = 0;
    for (int expert = lane_index(); expert < a.experts; expert += kWarpLanes)
      total += expf(z[expert] - top);
    total = Warp::reduce(total, Sum());
  }
  for (int k = lane_index(); k < a.top_k; k += kWarpLanes) {
    const float own_scale = a.expert_scales != nullptr ? a.expert_scales[choices[k]] : 1;
    weights[k] = weights[k] / total * a.scale * own_scale;
  }
}

// MoeOps::moe_route_backward has the formula.
KBIT_DEVICE void moe_route_backward(const MoeRouteBackward& a) {
  const MoeRoute& r = a.route;
  const std::int64_t token = Warp::number();
  if (token >= r.tokens) return;
  const float* z = r.logits + token * r.experts;
  const std::int32_t* choices = r.choices + token * r.top_k;
  const float* weights = r.weights + token * r.top_k;
  const float* dy = a.dy + token * r.top_k;
  const float top = z[choices[0]];
  const bool sums_all = !r.renormalize && !r.is_sigmoid;
  float sum = 0;
  float total = 0;
  for (int k = 0; k < r.top_k; ++k) {
    sum += weights[k] * dy[k];
    if (r.renormalize) total += router_score(r, z[choices[k]], top);
  }
  if (sums_all) {
    for (int expert = lane_index(); expert < r.experts; expert += kWarpLanes)
      total += expf(z[expert] - top);
    total = Warp::reduce(total, Sum());
  }
  const float factor = r.renormalize || sums_all ? -sum / (total + r.epsilon) : 0;
  for (int expert = lane_index(); expert < r.experts; expert += kWarpLanes) {
    const float score = router_score(r, z[expert], top);
    float d = sums_all ? factor * score : 0;
    for (int k = 0; k < r.top_k; ++k)
      d = choices[k] == expert ? weights[k] * dy[k] + factor * score : d;
    a.dx[token * r.experts + expert] = r.is_sigmoid ? d * (1 - score) : d;
  }
}

constexpr int kGroupingThreads = 1024;

// The order of the sets varies from run to run, but no row's result depends on its neighbours.
KBIT_DEVICE void group_by_expert(const GroupByExpert& a, int& used) {
  if (thread_index() == 0) used = 0;
  sync_block();
  for (int expert = warp_index(); expert < a.experts; expert += kGroupingThreads / kWarpLanes) {
    int count = 0;
    for (int row = lane_index(); row < a.rows; row += kWarpLanes)
      count += a.choices[row] == expert ? 1 : 0;
    count = Warp::reduce(count, Sum());
    if (count == 0) continue;
    const int set_count = (count + a.size - 1) / a.size;
    ExpertRows* sets = a.sets + shuffle(lane_index() == 0 ? atomic_add(&used, set_count) : 0, 0);
    for (int set = lane_index(); set < set_count; set += kWarpLanes) {
      sets[set].expert = expert;
      sets[set].count = lesser(a.size, count - set * a.size);
    }
    for (int first = 0, placed = 0; first < a.rows; first += kWarpLanes) {
      const int row = first + lane_index();
      const bool is_own = row < a.rows && a.choices[row] == expert;
      const std::uint32_t matches = ballot(is_own);
      const int place = placed + count_bits(matches & ((1U << lane_index()) - 1));
      if (is_own) sets[place / a.size].rows[place % a.size] = row;
      placed += count_bits(matches);
    }
  }
  sync_block();
  for (int set = used + thread_index(); set < a.set_count; set += kGroupingThreads)
    a.sets[set].count = 0;
}

KBIT_DEVICE void grouped_lora_shrink(const GroupedLoraShrink& a) {
  const std::int64_t row = Warp::number() / a.lora.max_rank;
  const std::int64_t index = Warp::number() % a.lora.max_rank;
  if (row >= a.lora.rows) return;
  const ExpertFactors own = a.lora.factors[a.lora.choices[row]];
  if (index >= own.rank) return;
  float sum = 0;
  for_each_vec8(Warp(), a.cols, [&](int col) {
    const Vec8 x = load_vec8(a.x, row / a.rows_per_input, col, a.cols);
    const Vec8 factor = load_vec8(own.a, index, col, a.cols);
    each([&](int i) { sum += x[i] * factor[i]; });
  });
  sum = Warp::reduce(sum, Sum());
  if (lane_index() == 0) store_value(a.lora.middle, row, index, sum * own.scale);
}

KBIT_DEVICE void grouped_lora_expand(const GroupedLoraExpand& a) {
  const std::int64_t row = flat_index() / a.cols;
  const std::int64_t col = flat_index() % a.cols;
  if (row >= a.lora.rows) return;
  const ExpertFactors own = a.lora.factors[a.lora.choices[row]];
  float sum = 0;
  for (int first = 0; first < own.rank; first += kVecSize) {
    const Vec8 middle = load_vec8(a.lora.middle, row, first, own.rank);
    const Vec8 factor = load_vec8(own.b, col, first, own.rank);
    each([&](int i) { sum += middle[i] * factor[i]; });
  }
  store_value(a.y, row, col, load_value(a.y, row, col) + sum);
}

KBIT_DEVICE void clamped_gate(const ClampedGate& a) {
  const std::int64_t i = flat_index();
  if (i >= a.count) return;
  const float raw_gate = a.pairs[2 * i];
  const float raw_up = a.pairs[2 * i + 1];
  const bool clamps_gate = raw_gate > a.limit;
  const bool clamps_up = fabsf(raw_up) > a.limit;
  const float gate = clamps_gate ? a.limit : raw_gate;
  const float up = (clamps_up ? copysignf(a.limit, raw_up) : raw_up) + 1;
  const float sigmoid = sigmoid_of(a.alpha * gate);
  if (a.dy == nullptr) {
    a.to[i] = gate * sigmoid * up;
    return;
  }
  a.to[2 * i] = clamps_gate ? 0 : a.dy[i] * up * sigmoid * (1 + a.alpha * gate * (1 - sigmoid));
  a.to[2 * i + 1] = clamps_up ? 0 : a.dy[i] * gate * sigmoid;
}

KBIT_DEVICE void moe_combine(const MoeCombine& a) {
  const Cell at = own_vec8(a.cols);
  if (at.row >= a.tokens) return;
  Vec8 sum = load_vec8(a.residual, at.row, at.col, a.cols);
  for (int row = at.row * a.top_k; row < (at.row + 1) * a.top_k; ++row) {
    const Vec8 y = load_vec8(a.y, row, at.col, a.cols);
    each([&](int i) { sum[i] += a.weights[row] * y[i]; });
  }
  store_vec8(a.to, at.row, at.col, a.cols, sum);
}

KBIT_DEVICE void moe_combine_backward(const MoeCombineBackward& a) {
  const auto row = static_cast<int>(Warp::number());
  if (row >= a.rows) return;
  const float weight = a.weights[row];
  float sum = 0;
  for_each_vec8(Warp(), a.cols, [&](int col) {
    Vec8 d = load_vec8(a.dy, row / a.top_k, col, a.cols);
    const Vec8 y = load_vec8(a.y, row, col, a.cols);
    each([&](int i) {
      sum += d[i] * y[i];
      d[i] *= weight;
    });
    store_vec8(a.d_rows, row, col, a.cols, d);
  });
  sum = Warp::reduce(sum, Sum());
  if (lane_index() == 0) a.d_weights[row] = sum;
}

}  // namespace

void add_moe_kernels(KernelTable& table) {
  add_kernel<moe_route>(table);
  add_kernel<moe_route_backward>(table);
  add_kernel<group_by_expert, kGroupingThreads>(table);
  add_kernel<grouped_lora_shrink>(table);
  add_kernel<grouped_lora_expand>(table);
  add_kernel<clamped_gate>(table);
  add_kernel<moe_combine>(table);
  add_kernel<moe_combine_backward>(table);
}

}  // namespace kbit::cuda
