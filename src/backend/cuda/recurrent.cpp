#include "backend/cuda/kernels/recurrent.h"

#include <algorithm>

#include "backend/cuda/cuda_backend.h"

namespace kbit::cuda {
namespace {

StateSlots slots_of(const RecurrentState& state) {
  return {state.sequences.data<RecurrentRows>(), state.saves.data<std::int32_t>(),
          state.slots ? state.slots.data<float>() + state.first : nullptr, state.slots.cols(),
          narrow(state.sequences.rows())};
}

ConvInput conv_input_of(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const RecurrentState& state) {
  return {x.data<float>(),  weight.data<float>(), bias.data<float>(),   slots_of(state),
          narrow(x.rows()), narrow(x.cols()),     narrow(weight.rows())};
}

bool fits_registers(const ScanShape& shape) {
  return std::max(shape.key_dim, shape.value_dim) <= kScanLanes * kScanLarge;
}

/// A scan's inputs after PrepareScan, and the memory that holds them.
struct PreparedScan {
  PreparedScan(CudaBackend& backend, const Tensor& qkv, const Tensor& gates,
               const ScanParams& params, const RecurrentState& state)
      : stream(backend.stream()),
        query_key(backend.temporary(DType::float32, qkv.rows(), 2 * params.shape.key_width())),
        coefficients(backend.temporary(DType::uint8, qkv.rows() * params.shape.heads,
                                       sizeof(ScanCoefficients))),
        input{qkv.data<float>(),
              query_key.data<float>(),
              coefficients.data<ScanCoefficients>(),
              params.log_rate.data<float>(),
              params.skip.data<float>(),
              slots_of(state),
              params.shape,
              narrow(qkv.rows()),
              params.delta_rule} {
    stream.launch(PrepareScan{input, gates.data<float>(), params.step_bias.data<float>(),
                              params.min_step, params.max_step},
                  warps_for(coefficients.rows()));
  }

  /// Launches a sweep over `vectors` columns or rows of each state, each of `size` values.
  template <class Arguments>
  void sweep(const Arguments& arguments, int vectors, int size) const {
    const std::int64_t values = divide_up(size, kScanLanes);
    const int wide = values <= kScanMedium ? kScanMedium : kScanLarge;
    stream.launch(
        arguments,
        {threads_for(vectors * kScanLanes).x, input.shape.heads, input.states.sequence_count},
        values <= kScanSmall ? kScanSmall : wide);
  }

  Stream& stream;
  Tensor query_key;
  Tensor coefficients;
  ScanInput input;
};

}  // namespace

Tensor CudaBackend::causal_conv(const Tensor& x, const ConvParams& params,
                                const RecurrentState& state) {
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  const ConvInput input = conv_input_of(x, params.weight, params.bias, state);
  stream_->launch(Convolve{input, y.data<float>(), nullptr, params.activation(), false},
                  threads_for(x.rows() * x.cols()));
  if (state.slots)
    stream_->launch(SaveConvStates{input}, {threads_for(x.cols()).x, state.sequences.rows()});
  return y;
}

Tensor CudaBackend::causal_conv_backward(const Tensor& x, const ConvParams& params,
                                         const Tensor& sequences, const Tensor& dy) {
  const Grid grid = threads_for(x.rows() * x.cols());
  Tensor d_sums = dy;
  if (params.silu) {
    d_sums = temporary(DType::float32, x.rows(), x.cols());
    stream_->launch(Convolve{conv_input_of(x, params.weight, params.bias, {sequences}),
                             d_sums.data<float>(), dy.data<float>(), Activation::silu, false},
                    grid);
  }
  Tensor dx = temporary(DType::float32, x.rows(), x.cols());
  stream_->launch(Convolve{conv_input_of(d_sums, params.weight, {}, {sequences}), dx.data<float>(),
                           nullptr, Activation::none, true},
                  grid);
  return dx;
}

Tensor CudaBackend::scan(const Tensor& qkv, const Tensor& gates, const ScanParams& params,
                         const RecurrentState& state) {
  const ScanShape& shape = params.shape;
  if (!fits_registers(shape)) return Backend::scan(qkv, gates, params, state);
  Tensor y = temporary(DType::float32, qkv.rows(), shape.value_width());
  const PreparedScan prepared(*this, qkv, gates, params, state);
  prepared.sweep(ScanColumns{prepared.input, y.data<float>(), nullptr}, shape.value_dim,
                 shape.key_dim);
  return y;
}

std::pair<Tensor, Tensor> CudaBackend::scan_backward(const Tensor& qkv, const Tensor& gates,
                                                     const ScanParams& params,
                                                     const Tensor& sequences, const Tensor& dy) {
  const ScanShape& shape = params.shape;
  if (!fits_registers(shape)) return Backend::scan_backward(qkv, gates, params, sequences, dy);
  const auto for_each_token = [&](std::int64_t cols) {
    return temporary(DType::float32, qkv.rows(), cols);
  };
  const Tensor d_qkv = for_each_token(qkv.cols());
  const Tensor d_gates = for_each_token(gates.cols());
  const Tensor errors = for_each_token(shape.value_width());
  const Tensor du = for_each_token(shape.value_width());
  const Tensor by_head = for_each_token(shape.heads * 3 * shape.key_dim);
  const ScanGradients gradients{dy.data<float>(),      errors.data<float>(), du.data<float>(),
                                by_head.data<float>(), d_qkv.data<float>(),  d_gates.data<float>()};
  const PreparedScan prepared(*this, qkv, gates, params, {sequences});
  const ScanInput& input = prepared.input;
  prepared.sweep(ScanColumns{input, nullptr, errors.data<float>()}, shape.value_dim, shape.key_dim);
  prepared.sweep(ScanColumnsBackward{input, gradients}, shape.value_dim, shape.key_dim);
  prepared.sweep(ScanRowsBackward{input, gradients}, shape.key_dim, shape.value_dim);
  stream_->launch(ScanGatesBackward{input, gradients},
                  {warps_for(shape.heads).x, sequences.rows()});
  stream_->launch(ScanQueryKeyBackward{input, gradients},
                  warps_for(qkv.rows() * 2 * shape.key_heads));
  return {d_qkv, d_gates};
}

}  // namespace kbit::cuda
