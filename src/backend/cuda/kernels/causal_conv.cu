#include "backend/cuda/kernels/activations.h"
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/recurrent.h"

namespace kbit::cuda {
namespace {

KBIT_DEVICE RecurrentRows sequence_with_row(const StateSlots& states, int row) {
  int low = 0;
  for (int high = states.sequence_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (states.sequences[middle].first_row <= row ? low : high) = middle;
  }
  return states.sequences[low];
}

KBIT_DEVICE float& conv_state(const ConvInput& in, int slot, int index, int channel) {
  return in.states.slots[slot * in.states.slot_step + std::int64_t{index} * in.channels + channel];
}

/// A sequence's input at any row: from its state before its rows, and zero after them.
KBIT_DEVICE float conv_input(const ConvInput& in, const RecurrentRows& sequence, int row,
                             int channel) {
  const int t = row - sequence.first_row;
  if (t >= 0) return t < sequence.rows ? in.x[std::int64_t{row} * in.channels + channel] : 0;
  return sequence.slot == kNoSlot ? 0 : conv_state(in, sequence.slot, in.taps - 1 + t, channel);
}

KBIT_DEVICE void convolve(const Convolve& a) {
  const ConvInput& in = a.input;
  const std::int64_t i = flat_index();
  if (i >= std::int64_t{in.tokens} * in.channels) return;
  const auto row = static_cast<int>(i / in.channels);
  const auto channel = static_cast<int>(i % in.channels);
  const RecurrentRows sequence = sequence_with_row(in.states, row);
  float sum = in.bias != nullptr ? in.bias[channel] : 0;
  for (int tap = 0; tap < in.taps; ++tap) {
    const int distance = in.taps - 1 - tap;
    sum += in.weight[tap * in.channels + channel] *
           conv_input(in, sequence, a.is_reversed ? row + distance : row - distance, channel);
  }
  const WithDerivative result = activated(a.activation, sum);
  a.y[i] = a.dy != nullptr ? a.dy[i] * result.derivative : result.value;
}

KBIT_DEVICE void save_conv_states(const SaveConvStates& a) {
  const ConvInput& in = a.input;
  const auto channel = static_cast<int>(flat_index());
  if (channel >= in.channels) return;
  const RecurrentRows sequence = in.states.sequences[block_index().y];
  // The slot that the sequence started from is overwritten last, since other saves may read it.
  for (int pass = 0; pass < 2; ++pass) {
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const int slot = in.states.saves[row];
      if (slot == kNoSlot || (slot == sequence.slot) != (pass == 1)) continue;
      for (int index = 0; index < in.taps - 1; ++index)
        conv_state(in, slot, index, channel) =
            conv_input(in, sequence, row - in.taps + 2 + index, channel);
    }
  }
}

}  // namespace

void add_causal_conv_kernels(KernelTable& table) {
  add_kernel<convolve>(table);
  add_kernel<save_conv_states>(table);
}

}  // namespace kbit::cuda
