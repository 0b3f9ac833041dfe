#include "backend/cuda/kernels/norm_rope.h"
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/vec8.h"

namespace kbit::cuda {
namespace {

/// The run of values that one warp or thread block normalizes.
template <class ThreadGroup>
class NormedRun {
 public:
  KBIT_DEVICE NormedRun(const NormSpan& norm, ThreadGroup& threads)
      : norm_(norm),
        threads_(threads),
        row_(static_cast<int>(ThreadGroup::number()) / norm.heads),
        first_(static_cast<int>(ThreadGroup::number()) % norm.heads * norm.cols) {}

  KBIT_DEVICE bool exists() const { return row_ < norm_.rows; }
  KBIT_DEVICE Vec8 load(const Rows& rows, int col) const {
    return rows ? load_vec8(rows.from(0, first_), row_, col, norm_.cols) : Vec8{};
  }
  KBIT_DEVICE void store(const Rows& rows, int col, const Vec8& values, int padding = 0) const {
    store_vec8(rows.from(0, first_), row_, col, norm_.cols + padding, values);
  }
  KBIT_DEVICE Vec8 weight(int col) const { return load_vec8(norm_.weight, 0, col, norm_.cols); }

  /// The mean of the values that `terms(col)` gives.
  template <class Terms>
  KBIT_DEVICE float mean(const Terms& terms) const {
    float sum = 0;
    for_each_vec8(threads_, norm_.cols, [&](int col) {
      const Vec8 values = terms(col);
      each([&](int i) { sum += col + i < norm_.cols ? values[i] : 0; });
    });
    return threads_.reduce(sum, Sum()) / static_cast<float>(norm_.cols);
  }

  KBIT_DEVICE float centre(const Rows& x) const {
    return norm_.bias ? mean([&](int col) { return load(x, col); }) : 0;
  }
  KBIT_DEVICE float variance(const Rows& x, float centre) const {
    return norm_.epsilon + mean([&](int col) {
             Vec8 values = load(x, col);
             each([&](int i) { values[i] = (values[i] - centre) * (values[i] - centre); });
             return values;
           });
  }

 private:
  const NormSpan& norm_;
  ThreadGroup& threads_;
  int row_;
  int first_;
};

template <class ThreadGroup>
KBIT_DEVICE void normalize(const Normalize& a, ThreadGroup& threads) {
  const NormedRun<ThreadGroup> run(a.norm, threads);
  if (!run.exists()) return;
  const float centre = run.centre(a.x);
  const float factor = 1 / sqrtf(run.variance(a.x, centre));
  for_each_vec8(threads, a.norm.cols + a.padding, [&](int col) {
    const Vec8 weight = run.weight(col);
    const Vec8 x = run.load(a.x, col);
    Vec8 y = load_vec8(a.norm.bias, 0, col, a.norm.cols);
    each([&](int i) { y[i] += (x[i] - centre) * factor * weight[i]; });
    run.store(a.to, col, y, a.padding);
    if (a.copy) run.store(a.copy, col, x);
  });
}

template <class ThreadGroup>
KBIT_DEVICE void normalize_backward(const NormalizeBackward& a, ThreadGroup& threads) {
  const NormedRun<ThreadGroup> run(a.norm, threads);
  if (!run.exists()) return;
  const auto weighted = [&](int col) {
    const Vec8 weight = run.weight(col);
    Vec8 d = run.load(a.dy, col);
    each([&](int i) { d[i] *= weight[i]; });
    return d;
  };
  const float centre = run.centre(a.x);
  const float variance = run.variance(a.x, centre);
  const float shift = a.norm.bias ? run.mean(weighted) : 0;
  const float along = run.mean([&](int col) {
    Vec8 d = weighted(col);
    const Vec8 x = run.load(a.x, col);
    each([&](int i) { d[i] *= x[i] - centre; });
    return d;
  }) / variance;
  const float factor = 1 / sqrtf(variance);
  for_each_vec8(threads, a.norm.cols, [&](int col) {
    Vec8 dx = run.load(a.plus, col);
    const Vec8 d = weighted(col);
    const Vec8 x = run.load(a.x, col);
    each([&](int i) { dx[i] += (d[i] - shift - (x[i] - centre) * along) * factor; });
    run.store(a.to, col, dx);
  });
}

KBIT_DEVICE void rope_table(const RopeTable& a) {
  const auto index = static_cast<int>(flat_index());
  const int token = index / a.pairs;
  const int pair = index % a.pairs;
  if (token >= a.tokens) return;
  const bool is_long = a.long_frequencies != nullptr && a.lengths[token] > a.switch_length;
  const float angle =
      static_cast<float>(a.positions[token]) * (is_long ? a.long_frequencies : a.frequencies)[pair];
  const bool scales_queries = a.query_period != 0;
  float* row = a.table + std::int64_t{token} * (2 * a.pairs + (scales_queries ? 1 : 0));
  row[pair] = cosf(angle) * a.magnitude;
  row[a.pairs + pair] = sinf(angle) * a.magnitude;
  if (!scales_queries || pair != 0) return;
  const int periods = a.positions[token] / a.query_period;
  row[2 * a.pairs] = 1 + a.query_growth * logf(static_cast<float>(1 + periods));
}

KBIT_DEVICE void apply_rope(const ApplyRope& a) {
  const auto index = static_cast<int>(flat_index());
  const int token = index / a.angles.pairs;
  const int pair = index % a.angles.pairs;
  if (token >= a.tokens) return;
  const int first_head = block_index().y * ApplyRope::kHeads;
  const int distance = a.angles.distance();
  auto* x =
      reinterpret_cast<float*>(a.qkv.at(token, first_head * a.head_dim + a.angles.column(pair)));
  RopeAngles::Pair results[ApplyRope::kHeads] = {};
  each<ApplyRope::kHeads>([&](int h) {
    // Repeating the last head keeps branches from between the loads.
    const float* values = x + lesser(h, a.heads - 1 - first_head) * a.head_dim;
    results[h] = a.angles.rotated({values[0], values[distance]}, token, first_head + h, pair);
  });
  each<ApplyRope::kHeads>([&](int h) {
    if (first_head + h >= a.heads) return;
    x[h * a.head_dim] = results[h].first;
    x[h * a.head_dim + distance] = results[h].second;
  });
}

}  // namespace

void add_norm_rope_kernels(KernelTable& table) {
  // A row of 4,096 values then takes one load from each thread.
  constexpr int kRowThreads = 512;
  add_kernel<normalize<Block<kRowThreads>>, kRowThreads, 2>(table, kBlockForEachRow);
  add_kernel<normalize<Warp>, kBlockThreads, 4>(table, kWarpForEachHead);
  add_kernel<normalize_backward<Block<>>, kBlockThreads, 3>(table, kBlockForEachRow);
  add_kernel<normalize_backward<Warp>, kBlockThreads, 3>(table, kWarpForEachHead);
  add_kernel<rope_table>(table);
  add_kernel<apply_rope>(table);
}

}  // namespace kbit::cuda
