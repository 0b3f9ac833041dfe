#include "backend/cpu/prepared_input.h"

namespace kbit::cpu {

PreparedInput::PreparedInput(const Kernels& kernels, Backend& backend, const Slots& slots,
                             std::int64_t cols, const InputForm& form)
    : kernels_(kernels), cols_(cols) {
  using Kind = InputForm::Kind;
  const bool integers = form.kind != Kind::floats && form.kind != Kind::pairs;
  const std::int64_t blocks = divide_up(cols, kBlock);
  const std::int64_t quantized =
      form.kind == Kind::summed_blocks ? sizeof(SummedBlock) : sizeof(QuantizedBlock);
  const std::int64_t entry = integers ? quantized : kBlock * (form.kind == Kind::pairs ? 2L : 4L);
  slot_bytes_ = blocks * entry;
  data_ = {backend, round_up(slots.count, slots.width) * slot_bytes_};
  if (integers) {
    max_outliers_ =
        form.kind == Kind::llm_int8 ? cols : cols / static_cast<int>(form.threshold) + 1;
    tokens_ = {backend, slots.count};
    outliers_ = {backend, slots.count * max_outliers_};
  }
  activations_ = {form, data_.at(), slots.width, static_cast<int>(blocks), tokens_.at()};
}

PreparedInput::PreparedInput(Machine& machine, const View& x, const Slots& slots, const Norm* norm,
                             const InputForm& form)
    : PreparedInput(machine.kernels, x.tensor.backend(), slots, x.cols, form) {
  const auto zone = machine.zone("quantizing inputs");
  const std::int64_t width = slots.width;
  const std::int64_t room = round_up(cols_, kBlock);
  const Scratch<float> rows(x.tensor.backend(), machine.pool.size() * 2 * room);
  machine.for_each(
      divide_up(slots.count, width), width * cols_, [&](std::int64_t tile, int thread) {
        float* row = rows.at(thread * 2 * room);
        for (std::int64_t t = tile * width; t < std::min(slots.count, (tile + 1) * width); ++t) {
          if (slots.result_row(t) < 0) continue;
          const float* source = x.at(slots.result_row(t) / slots.fan_out, 0);
          if (norm != nullptr) {
            kernels_.normalize(source, row_norm(*norm), row);
          } else {
            std::copy_n(source, cols_, row);
          }
          for (std::int64_t i = 0; form.column_order != nullptr && i < cols_; ++i)
            row[room + i] = row[form.column_order[i]];
          put(form.column_order != nullptr ? row + room : row, t);
        }
      });
}

void PreparedInput::prefetch_into(std::int64_t first, std::int64_t count,
                                  PrefetchQueue& prefetches) const {
  prefetches.add(data_.at(first * slot_bytes_), count * slot_bytes_);
  for (std::int64_t slot = first; max_outliers_ != 0 && slot < first + count; ++slot)
    prefetches.add(outliers_.at(slot * max_outliers_), sizeof(Outlier));
}

void PreparedInput::put(float* row, std::int64_t slot) const {
  std::fill(row + cols_, row + round_up(cols_, kBlock), 0.0F);
  if (max_outliers_ != 0) tokens_[slot].outliers = outliers_.at(slot * max_outliers_);
  kernels_.prepare(row, cols_, activations_, slot);
}

}  // namespace kbit::cpu
