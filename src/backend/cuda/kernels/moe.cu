#include "backend/cuda/kernels/moe.h"
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/vec8.h"

namespace kbit::cuda {
namespace {

KBIT_DEVICE void moe_route(const MoeRoute& a) {
  const std::int64_t token = Warp::number();
  if (token >= a.tokens) return;
  const float* z = a.logits + token * a.experts;
  float* weights = a.weights + token * a.top_k;
  Ranked<float> last{HUGE_VALF, -1};
  float top = 0;
  float total = 0;
  for (int k = 0; k < a.top_k; ++k) {
    Ranked<float> best{-HUGE_VALF, a.experts};
    for (int expert = lane_index(); expert < a.experts; expert += kWarpLanes) {
      const float score = is_nan(z[expert]) ? HUGE_VALF : z[expert];
      if (score < last.score || (score == last.score && expert > last.index))
        best = ArgMax()(best, {score, expert});
    }
    last = Warp::reduce(best, ArgMax());
    if (k == 0) top = z[last.index];
    const float weight = expf(last.score - top);
    total += weight;
    if (lane_index() != k % kWarpLanes) continue;
    a.choices[token * a.top_k + k] = last.index;
    weights[k] = weight;
  }
  if (!a.renormalize) {
    total = 0;
    for (int expert = lane_index(); expert < a.experts; expert += kWarpLanes)
      total += expf(z[expert] - top);
    total = Warp::reduce(total, Sum());
  }
  for (int k = lane_index(); k < a.top_k; k += kWarpLanes) weights[k] /= total;
}

KBIT_DEVICE void moe_route_backward(const MoeRouteBackward& a) {
  const MoeRoute& r = a.route;
  const std::int64_t token = Warp::number();
  if (token >= r.tokens) return;
  const float* z = r.logits + token * r.experts;
  const std::int32_t* choices = r.choices + token * r.top_k;
  const float* weights = r.weights + token * r.top_k;
  const float* dy = a.dy + token * r.top_k;
  float mean = 0;
  for (int k = 0; k < r.top_k; ++k) mean += weights[k] * dy[k];
  for (int expert = lane_index(); expert < r.experts; expert += kWarpLanes) {
    // Renormalized routing weights are a softmax over the top-k experts alone.
    float d = r.renormalize ? 0 : -mean * weights[0] * expf(z[expert] - z[choices[0]]);
    for (int k = 0; k < r.top_k; ++k) d = choices[k] == expert ? weights[k] * (dy[k] - mean) : d;
    a.dx[token * r.experts + expert] = d;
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
  add_kernel<moe_combine>(table);
  add_kernel<moe_combine_backward>(table);
}

}  // namespace kbit::cuda
