// The depthwise causal convolution. Its state is [taps - 1][channels], oldest input first.
#include <algorithm>
#include <cstring>
#include <span>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"

namespace kbit::cpu {
namespace {

std::span<const RecurrentRows> recurrent_rows(const Tensor& sequences) {
  return {sequences.data<RecurrentRows>(), static_cast<size_t>(sequences.rows())};
}

/// The sequence that each row of the batch belongs to.
Scratch<const RecurrentRows*> owners_of_rows(const Tensor& sequences, std::int64_t rows) {
  Scratch<const RecurrentRows*> owners(sequences.backend(), rows);
  for (const RecurrentRows& sequence : recurrent_rows(sequences))
    std::fill_n(owners.at(sequence.first_row), sequence.rows, &sequence);
  return owners;
}

/// Finds a sequence's inputs in the batch, or before its first row in its state.
struct ConvInputs {
  float* in_slot(std::int32_t slot, std::int64_t index) const {
    return state.slots.data<float>(slot) + state.first + index * x.cols();
  }

  /// Null stands for zeros.
  const float* at(const RecurrentRows& sequence, std::int64_t row) const {
    if (row >= sequence.first_row) return x.data<float>(row);
    if (sequence.slot == kNoSlot) return nullptr;
    return in_slot(sequence.slot, taps - 1 + row - sequence.first_row);
  }

  void convolve(const Kernels& kernels, const RecurrentRows& sequence, std::int64_t row, bool silu,
                float* out) const {
    const float* inputs[kMaxConvTaps];
    for (int tap = 0; tap < taps; ++tap) inputs[tap] = at(sequence, row - taps + 1 + tap);
    kernels.convolve({inputs, taps, params.weight.data<float>(), params.bias.data<float>(),
                      x.cols(), silu, out});
  }

  void save(const RecurrentRows& sequence, std::int64_t row, std::int32_t slot) const {
    for (int index = 0; index < taps - 1; ++index) {
      if (const float* input = at(sequence, row - taps + 2 + index)) {
        std::memcpy(in_slot(slot, index), input, x.cols() * sizeof(float));
      } else {
        std::fill_n(in_slot(slot, index), x.cols(), 0.0F);
      }
    }
  }

  const Tensor& x;
  const ConvParams& params;
  const RecurrentState& state;
  int taps = static_cast<int>(params.weight.rows());
};

}  // namespace

Tensor CpuBackend::causal_conv(const Tensor& x, const ConvParams& params,
                               const RecurrentState& state) {
  const auto zone = machine_.zone("convolutions");
  KBIT_CHECK(params.weight.rows() <= kMaxConvTaps);
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  const ConvInputs inputs{x, params, state};
  const auto owners = owners_of_rows(state.sequences, x.rows());
  machine_.for_each(x.rows(), x.cols(), [&](std::int64_t row, int) {
    inputs.convolve(machine_.kernels, *owners[row], row, params.silu, y.data<float>(row));
  });
  const auto sequences = recurrent_rows(state.sequences);
  machine_.for_each(std::ssize(sequences), x.cols(), [&](std::int64_t index, int) {
    const RecurrentRows& sequence = sequences[index];
    // The slot that the sequence started from is overwritten last, since other saves may read it.
    for (const bool in_place : {false, true}) {
      for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
        const std::int32_t slot = *state.saves.data<std::int32_t>(row);
        if (slot != kNoSlot && (slot == sequence.slot) == in_place)
          inputs.save(sequence, row, slot);
      }
    }
  });
  return y;
}

Tensor CpuBackend::causal_conv_backward(const Tensor& x, const ConvParams& params,
                                        const Tensor& sequences, const Tensor& dy) {
  const auto zone = machine_.zone("convolutions");
  const Kernels& kernels = machine_.kernels;
  const RecurrentState no_state;
  const ConvInputs inputs{x, params, no_state};
  const auto owners = owners_of_rows(sequences, x.rows());
  Tensor dx = temporary(DType::float32, x.rows(), x.cols());
  // A band of rows goes backwards in time, and keeps the gradients of its last `taps` sums in a
  // ring.
  constexpr std::int64_t kBandRows = 64;
  const int taps = inputs.taps;
  const std::int64_t step = padded_stride(x.cols());
  const Scratch<float> rings(*this, machine_.pool.size() * taps * step);
  machine_.pool.run(divide_up(x.rows(), kBandRows), [&](std::int64_t band, int thread) {
    const auto d_sums = [&](std::int64_t row) {
      return params.silu ? rings.at((thread * taps + row % taps) * step) : dy.data<float>(row);
    };
    const std::int64_t end = (band + 1) * kBandRows;
    for (std::int64_t row = std::min(x.rows(), end + taps - 1) - 1; row >= end - kBandRows; --row) {
      const RecurrentRows& sequence = *owners[row];
      if (params.silu) {
        inputs.convolve(kernels, sequence, row, false, d_sums(row));
        kernels.epilogue_backward({.y = {d_sums(row)},
                                   .activation = Activation::silu,
                                   .out = dy.data<float>(row),
                                   .count = x.cols()},
                                  d_sums(row), nullptr);
      }
      if (row >= end) continue;
      // The input gradient is the same convolution, over the later rows.
      const float* later[kMaxConvTaps];
      for (int tap = 0; tap < taps; ++tap) {
        const std::int64_t reader = row + taps - 1 - tap;
        later[tap] = reader < sequence.first_row + sequence.rows ? d_sums(reader) : nullptr;
      }
      kernels.convolve({later, taps, params.weight.data<float>(), nullptr, x.cols(), false,
                        dx.data<float>(row)});
    }
  });
  return dx;
}

}  // namespace kbit::cpu
