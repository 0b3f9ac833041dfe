// The MoE operations around the grouped matmul, which is in linear.cpp.
#include "backend/cuda/kernels/moe.h"

#include <algorithm>

#include "backend/cuda/cuda_backend.h"

namespace kbit::cuda {
namespace {

MoeRoute route_of(const Tensor& logits, const RouterParams& params, const RouterTensors& tensors,
                  const Routing& routing) {
  return {.logits = logits.data<float>(),
          .tokens = narrow(logits.rows()),
          .experts = narrow(logits.cols()),
          .top_k = params.top_k,
          .is_sigmoid = params.score == RouterScore::sigmoid,
          .renormalize = params.renormalize,
          .scale = params.scale,
          .epsilon = kRouterEpsilon,
          .groups = params.groups,
          .top_groups = params.top_groups,
          .selection_bias = tensors.selection_bias.data<float>(),
          .expert_scales = tensors.expert_scales.data<float>(),
          .choices = routing.experts.data<std::int32_t>(),
          .weights = routing.weights.data<float>()};
}

static_assert(kMaxExpertGroups <= kWarpLanes, "a lane ranks each group of experts");

}  // namespace

Routing CudaBackend::moe_route(const Tensor& logits, const RouterParams& params,
                               const RouterTensors& tensors) {
  Routing routing{temporary(DType::int32, logits.rows(), params.top_k),
                  temporary(DType::float32, logits.rows(), params.top_k)};
  stream_->launch(route_of(logits, params, tensors, routing), warps_for(logits.rows()));
  return routing;
}

Tensor CudaBackend::moe_route_backward(const Tensor& logits, const RouterParams& params,
                                       const Routing& routing, const Tensor& dy) {
  Tensor dx = temporary(DType::float32, logits.rows(), logits.cols());
  stream_->launch(
      MoeRouteBackward{route_of(logits, params, {}, routing), dy.data<float>(), dx.data<float>()},
      warps_for(logits.rows()));
  return dx;
}

void CudaBackend::add_grouped_lora(const Tensor& x, const Tensor& choices,
                                   std::span<const GroupedLora> updates, const Tensor& y) {
  if (y.rows() == 0) return;
  for (const GroupedLora& update : updates) {
    GroupedLoraArgs args{.choices = choices.data<std::int32_t>(), .rows = narrow(y.rows())};
    int inputs = 0;
    int outputs = 0;
    expert_factors_.clear();
    for (const ExpertLora& lora : update.experts) {
      expert_factors_.push_back(
          {rows_of(lora.a), rows_of(lora.b), narrow(lora.a.rows()), lora.scale});
      args.max_rank = std::max(args.max_rank, narrow(lora.a.rows()));
      inputs = std::max(inputs, narrow(lora.a.cols()));
      outputs = std::max(outputs, narrow(lora.b.rows()));
    }
    if (args.max_rank == 0) continue;
    const Tensor table =
        send(expert_factors_.data(), expert_factors_.size() * sizeof(ExpertFactors));
    const Tensor middle = temporary(DType::float32, y.rows(), args.max_rank);
    args.factors = table.data<ExpertFactors>();
    args.middle = rows_of(middle);
    stream_->launch(GroupedLoraShrink{args, rows_of(x), inputs, narrow(y.rows() / x.rows())},
                    warps_for(y.rows() * args.max_rank));
    stream_->launch(GroupedLoraExpand{args, rows_of(y).from(0, update.column), outputs},
                    threads_for(y.rows() * outputs));
  }
}

Tensor CudaBackend::clamped_swiglu(const Tensor& y, const ClampedSwiglu& params) {
  Tensor out = temporary(DType::float32, y.rows(), y.cols() / 2);
  const std::int64_t count = out.rows() * out.cols();
  stream_->launch(
      ClampedGate{y.data<float>(), count, params.alpha, params.limit, nullptr, out.data<float>()},
      threads_for(count));
  return out;
}

Tensor CudaBackend::clamped_swiglu_backward(const Tensor& y, const ClampedSwiglu& params,
                                            const Tensor& dy) {
  Tensor dx = temporary(DType::float32, y.rows(), y.cols());
  const std::int64_t count = dy.rows() * dy.cols();
  stream_->launch(ClampedGate{y.data<float>(), count, params.alpha, params.limit, dy.data<float>(),
                              dx.data<float>()},
                  threads_for(count));
  return dx;
}

Tensor CudaBackend::moe_combine(const Tensor& y, const Tensor& weights, const Tensor& residual) {
  Tensor combined = temporary(DType::float32, weights.rows(), y.cols());
  stream_->launch(
      MoeCombine{rows_of(y), weights.data<float>(), narrow(weights.cols()), rows_of(residual),
                 rows_of(combined), narrow(combined.rows()), narrow(combined.cols())},
      vec8s_for(combined.rows(), combined.cols()));
  return combined;
}

std::pair<Tensor, Tensor> CudaBackend::moe_combine_backward(const Tensor& y, const Tensor& weights,
                                                            const Tensor& dy) {
  Tensor d_rows = temporary(DType::float32, y.rows(), y.cols());
  Tensor d_weights = temporary(DType::float32, weights.rows(), weights.cols());
  stream_->launch(MoeCombineBackward{rows_of(y), weights.data<float>(), narrow(weights.cols()),
                                     rows_of(dy), rows_of(d_rows), d_weights.data<float>(),
                                     narrow(y.rows()), narrow(y.cols())},
                  warps_for(y.rows()));
  return {d_rows, d_weights};
}

}  // namespace kbit::cuda
