#include "train/optim/optimizer.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "formats/safetensors.h"

namespace kbit::train {
namespace {

/// Optimizer state is paged, saved and restored in chunks of this many rows.
constexpr std::int64_t kChunkRows = 512;

template <class Slots, class Pick>
double squares_of(Backend& backend, const Slots& slots, const Pick& pick) {
  std::vector<Tensor> tensors;
  tensors.reserve(slots.size());
  for (const auto& slot : slots) tensors.push_back(pick(slot.parameter.value));
  return backend.sum_of_squares(tensors);
}

}  // namespace

Optimizer::Optimizer(Backend& backend, OptimizerConfig config,
                     std::span<const NamedParameter> parameters, const fs::path& folder)
    : backend_(backend), config_(std::move(config)) {
  std::uint64_t bytes = 0;
  for (const NamedParameter& parameter : parameters) {
    const std::int64_t size = parameter.value.data.rows() * parameter.value.data.cols();
    const bool is_eight_bit = config_.has_eight_bit_state(size, parameter.is_table);
    Slot slot{parameter,
              is_eight_bit,
              divide_up(size, kStateBlock),
              state_row_bytes(config_.rule, is_eight_bit),
              {},
              bytes};
    bytes += slot.rows * slot.row_bytes;
    if (!config_.is_paged) {
      slot.state = backend.allocate(DType::uint8, slot.rows, slot.row_bytes);
      backend.clear(slot.state);
    }
    slots_.push_back(std::move(slot));
  }
  if (!config_.is_paged) return;
  const Tensor managed = backend.allocate_paged(static_cast<std::int64_t>(bytes));
  if (!managed) {
    pages_.emplace(folder, bytes);
    return;
  }
  backend.clear(managed);
  for (Slot& slot : slots_) {
    slot.state = managed.columns(static_cast<std::int64_t>(slot.offset), slot.rows * slot.row_bytes)
                     .reshaped(slot.rows, slot.row_bytes);
  }
}

template <class Visitor>
void Optimizer::for_each_chunk(const Slot& slot, const Visitor& visit) {
  for (std::int64_t first = 0; first < slot.rows; first += kChunkRows) {
    const std::int64_t rows = std::min(kChunkRows, slot.rows - first);
    if (!pages_) {
      visit(first, slot.state.slice(first, rows));
      continue;
    }
    std::byte* home = &pages_->bytes()[slot.offset + first * slot.row_bytes];
    const Tensor chunk = backend_.temporary(DType::uint8, rows, slot.row_bytes);
    backend_.write(chunk, home);
    visit(first, chunk);
    backend_.read(chunk, home);
    pages_->release();
  }
}

double Optimizer::gradient_norm() const {
  return std::sqrt(squares_of(backend_, slots_, [](const Value& v) { return *v.gradient; }));
}

void Optimizer::step(std::int64_t count, double rate, double norm) {
  const double max_norm = config_.max_grad_norm;
  const auto clipping =
      static_cast<float>(max_norm > 0 ? std::min(1.0, max_norm / (norm + 1e-6)) : 1);
  for (const Slot& slot : slots_) {
    const double ratio = slot.parameter.has_loraplus_rate ? config_.loraplus_lr_ratio : 1;
    OptimizerStep step = config_.step(count, rate * ratio, slot.parameter.decays);
    step.eight_bit = slot.is_eight_bit;
    step.gradient_scale = clipping;
    const Value& value = slot.parameter.value;
    for_each_chunk(slot, [&](std::int64_t first, const Tensor& state) {
      backend_.optimize(value.data, *value.gradient, first, state, step);
    });
  }
}

void Optimizer::clear_gradients() const {
  for (const Slot& slot : slots_) backend_.clear(*slot.parameter.value.gradient);
}

bool Optimizer::parameters_are_finite() const {
  return std::isfinite(squares_of(backend_, slots_, [](const Value& v) { return v.data; }));
}

void Optimizer::save(const fs::path& file) {
  std::vector<TensorHeader> headers;
  headers.reserve(slots_.size());
  for (const Slot& slot : slots_) {
    headers.push_back({slot.parameter.name, DType::uint8, {slot.rows, slot.row_bytes}});
  }
  SafetensorsWriter writer(file, headers);
  for (const Slot& slot : slots_) {
    for_each_chunk(slot, [&](std::int64_t, const Tensor& state) {
      writer.write(backend_.download<std::byte>(state));
    });
  }
  writer.commit();
}

void Optimizer::restore(const fs::path& file) {
  std::map<std::string, StoredTensor> tensors;
  for (const StoredTensor& tensor : read_safetensors(file)) tensors[tensor.name] = tensor;
  for (const Slot& slot : slots_) {
    const StoredTensor& stored = tensors[slot.parameter.name];
    if (stored.dtype != DType::uint8 || stored.shape != std::vector{slot.rows, slot.row_bytes}) {
      throw error("{} has no state of this optimizer for {}", file.string(), slot.parameter.name)
          .cure("resume with the options that the run was started with");
    }
    for_each_chunk(slot, [&](std::int64_t first, const Tensor& state) {
      const auto bytes = stored.bytes.subspan(first * slot.row_bytes, state.bytes());
      backend_.write(state, bytes.data());
      stored.file->release(bytes);
    });
  }
}

}  // namespace kbit::train
