// The MoE operations around the grouped matmul, which is in matmul.cpp.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {
namespace {

/// Fills `best` with the indices of the largest keys, in descending order.
void select_top(std::span<const float> keys, std::span<std::int32_t> best) {
  const auto wanted = static_cast<int>(best.size());
  for (int index = 0; index < std::ssize(keys); ++index) {
    int place = std::min(index, wanted);
    for (; place > 0 && keys[index] > keys[best[place - 1]]; --place) {
      if (place < wanted) best[place] = best[place - 1];
    }
    if (place < wanted) best[place] = index;
  }
}

void mask_losing_groups(std::span<float> keys, const RouterParams& params) {
  const size_t size = keys.size() / params.groups;
  float sums[kMaxExpertGroups] = {};
  for (int group = 0; group < params.groups; ++group) {
    const std::span<const float> own = keys.subspan(group * size, size);
    std::int32_t top[2] = {};
    select_top(own, top);
    sums[group] = own[top[0]] + own[top[1]];
  }
  std::int32_t order[kMaxExpertGroups] = {};
  select_top(std::span(sums).first(params.groups), std::span(order).first(params.groups));
  for (int place = params.top_groups; place < params.groups; ++place)
    std::ranges::fill(keys.subspan(order[place] * size, size), -HUGE_VALF);
}

/// Routes one token. `room` has space for twice as many values as `logits`.
void route_token(const Kernels& kernels, std::span<const float> logits, const RouterParams& params,
                 const RouterTensors& tensors, float* room, std::span<std::int32_t> best,
                 std::span<float> weights) {
  const std::int64_t count = std::ssize(logits);
  const bool is_sigmoid = params.score == RouterScore::sigmoid;
  const std::span keys(room, logits.size());
  float* sigmoids = room + count;
  if (is_sigmoid) {
    kernels.apply_epilogue(
        {.y = {logits.data()}, .activation = Activation::sigmoid, .out = sigmoids, .count = count});
    kernels.scale_add(sigmoids, 1, tensors.selection_bias.data<float>(), count, keys.data());
  } else {
    std::ranges::copy(logits, keys.begin());
  }
  if (params.limits_groups()) mask_losing_groups(keys, params);
  select_top(keys, best);

  const float top = is_sigmoid ? 0 : kernels.largest(logits.data(), count);
  for (size_t i = 0; i < best.size(); ++i)
    weights[i] = is_sigmoid ? sigmoids[best[i]] : std::exp(logits[best[i]] - top);
  float total = 1;
  if (params.renormalize) {
    total = std::accumulate(weights.begin(), weights.end(), 0.0F) + kRouterEpsilon;
  } else if (!is_sigmoid) {
    total = kernels.sum_exp(logits.data(), count, top, 1, -HUGE_VALF);
  }
  const float* scales = tensors.expert_scales.data<float>();
  for (size_t i = 0; i < best.size(); ++i)
    weights[i] = weights[i] / total * params.scale * (scales != nullptr ? scales[best[i]] : 1);
}

/// A run of a row in the form of a plain SwiGLU: the clamped one is silu(gate) * up.
struct ClampedRun {
  static constexpr std::int64_t kSize = 256;

  ClampedRun(const float* pairs, std::int64_t values, ClampedSwiglu params) : count(values) {
    const float inverse = 1 / params.alpha;
    for (std::int64_t i = 0; i < values; ++i) {
      gate[i] = std::min(pairs[2 * i], params.limit) * params.alpha;
      up[i] = (std::min(std::max(pairs[2 * i + 1], -params.limit), params.limit) + 1) * inverse;
    }
  }

  Epilogue epilogue(float* out) const {
    return {.y = {gate}, .up = {up}, .activation = Activation::silu, .out = out, .count = count};
  }

  std::int64_t count;
  float gate[kSize];
  float up[kSize];
};

}  // namespace

Routing CpuBackend::moe_route(const Tensor& logits, const RouterParams& params,
                              const RouterTensors& tensors) {
  const auto zone = machine_.zone("moe routing");
  const std::int64_t count = logits.cols();
  const auto top_k = static_cast<size_t>(params.top_k);
  Routing routing{temporary(DType::int32, logits.rows(), params.top_k),
                  temporary(DType::float32, logits.rows(), params.top_k)};
  const Tensor room = temporary(DType::float32, machine_.pool.size(), padded_stride(2 * count));
  machine_.for_each(logits.rows(), count * params.top_k, [&](std::int64_t row, int thread) {
    route_token(machine_.kernels, {logits.data<float>(row), static_cast<size_t>(count)}, params,
                tensors, room.data<float>(thread), {routing.experts.data<std::int32_t>(row), top_k},
                {routing.weights.data<float>(row), top_k});
  });
  return routing;
}

Tensor CpuBackend::clamped_swiglu(const Tensor& y, const ClampedSwiglu& params) {
  const auto zone = machine_.zone("activations");
  Tensor out = temporary(DType::float32, y.rows(), y.cols() / 2);
  machine_.for_each(y.rows(), y.cols(), [&](std::int64_t row, int) {
    for (std::int64_t first = 0; first < out.cols(); first += ClampedRun::kSize) {
      const ClampedRun run(y.data<float>(row) + 2 * first,
                           std::min(ClampedRun::kSize, out.cols() - first), params);
      machine_.kernels.apply_epilogue(run.epilogue(out.data<float>(row) + first));
    }
  });
  return out;
}

Tensor CpuBackend::clamped_swiglu_backward(const Tensor& y, const ClampedSwiglu& params,
                                           const Tensor& dy) {
  const auto zone = machine_.zone("activations");
  Tensor dx = temporary(DType::float32, y.rows(), y.cols());
  machine_.for_each(y.rows(), y.cols(), [&](std::int64_t row, int) {
    const auto [alpha, limit] = params;
    const float inverse = 1 / alpha;
    for (std::int64_t first = 0; first < dy.cols(); first += ClampedRun::kSize) {
      const float* pairs = y.data<float>(row) + 2 * first;
      ClampedRun run(pairs, std::min(ClampedRun::kSize, dy.cols() - first), params);
      machine_.kernels.epilogue_backward(run.epilogue(dy.data<float>(row) + first), run.gate,
                                         run.up);
      float* d = dx.data<float>(row) + 2 * first;
      for (std::int64_t i = 0; i < run.count; ++i) {
        d[2 * i] = run.gate[i] * (pairs[2 * i] <= limit ? alpha : 0);
        d[2 * i + 1] = run.up[i] * (std::abs(pairs[2 * i + 1]) <= limit ? inverse : 0);
      }
    }
  });
  return dx;
}

Tensor CpuBackend::moe_combine(const Tensor& y, const Tensor& weights, const Tensor& residual) {
  const auto zone = machine_.zone("moe routing");
  Tensor combined = temporary(DType::float32, weights.rows(), y.cols());
  machine_.for_each(combined.rows(), weights.cols() * y.cols(), [&](std::int64_t row, int) {
    float* sum = combined.data<float>(row);
    for (std::int64_t k = 0; k < weights.cols(); ++k) {
      machine_.kernels.scale_add(y.data<float>(row * weights.cols() + k),
                                 weights.data<float>(row)[k],
                                 k == 0 ? residual.data<float>(row) : sum, y.cols(), sum);
    }
  });
  return combined;
}

// An expert with few rows is too little work to divide, so one thread takes all of it, and its
// intermediate results stay in that core's cache. An expert with so many rows that it would leave
// the other threads idle is divided among them. The bits are the same either way.
void CpuBackend::for_each_expert(std::span<const ExpertRun> runs, const ExpertTask& task) {
  const int threads = machine_.pool.size();
  if (threads == 1 || runs.empty()) return HostBackend::for_each_expert(runs, task);
  constexpr std::int64_t kMinDividedRows = 48;
  const std::int64_t entries = runs.back().first + runs.back().count;
  const std::int64_t most = std::max(kMinDividedRows, entries / (4 * threads));
  for (const ExpertRun& run : runs) {
    if (run.count > most) task(*this, run);
  }

  const auto zone = machine_.zone("moe experts");
  constexpr size_t kWorkerChunkBytes = size_t{16} << 20;
  while (std::ssize(workers_) < threads)
    workers_.push_back(std::make_unique<CpuBackend>(isa_, machine_.kernels, 1, kWorkerChunkBytes));
  machine_.pool.run(std::ssize(runs), [&](std::int64_t index, int thread) {
    if (runs[index].count <= most) task(*workers_[thread], runs[index]);
  });
}

}  // namespace kbit::cpu
