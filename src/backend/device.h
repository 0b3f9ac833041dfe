// The part of a back end that computes nothing: memory, the order of work, and measurements.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/matrix.h"
#include "backend/profile.h"
#include "backend/tensor.h"
#include "kbit/doctor.h"

namespace kbit {

struct DeviceInfo {
  std::string device;
  /// Empty if the device has no choice of instruction set.
  std::string isa;
  int threads = 1;
};

/// What code above the back end may ask about a device, so that it never tests for one by name.
struct Capabilities {
  /// Tensors live in host memory, so they count against the host's budget, and `borrow` copies
  /// nothing.
  bool host_memory = false;
  bool int8_kv_cache = false;
  /// Verifying a few draft tokens is cheap enough for n-gram speculative decoding to pay off.
  bool prompt_lookup = false;
  /// The device needs thousands of rows in a matmul to reach its full speed.
  bool needs_large_batches = false;
};

template <class T>
class HostView;

/// Calls take effect in order, and come from one thread at a time.
class Device {
 public:
  virtual ~Device() = default;
  virtual DeviceInfo info() const = 0;
  virtual Capabilities capabilities() const = 0;

  // Memory.

  /// An uninitialized tensor for an intermediate result, from a pool that is reused.
  virtual Tensor temporary(DType dtype, std::int64_t rows, std::int64_t cols) = 0;
  /// An uninitialized tensor that is meant to last.
  virtual Tensor allocate(DType dtype, std::int64_t rows, std::int64_t cols) = 0;
  /// A temporary in host memory, which the device can `copy` to and from.
  virtual Tensor host_temporary(DType dtype, std::int64_t rows, std::int64_t cols) {
    return temporary(dtype, rows, cols);
  }
  /// A row of bytes that the device pages out to the host when it needs the room. The tensor is
  /// absent if the device cannot page.
  virtual Tensor allocate_paged(std::int64_t /*bytes*/) { return {}; }
  /// A read-only table for `gather_rows`. It may stay where it is, kept alive by `owner`.
  virtual Tensor borrow(const HostMatrix& table, std::shared_ptr<const void> owner);
  virtual void write(const Tensor& target, const void* source) = 0;
  virtual void read(const Tensor& source, void* target) = 0;
  /// Fills `target` with zeros.
  virtual void clear(const Tensor& target);
  /// Frees the parts of the pool that hold no temporary.
  virtual void release_unused_memory() {}
  /// What a memory plan may spend: at most `max_memory`, unless that is 0.
  virtual Choice<std::uint64_t> memory_budget(std::uint64_t max_memory) const;
  /// Keeps the memory plan's figures, to quote them in an out-of-memory error.
  virtual void note_plan(std::string_view /*figures*/) {}

  Tensor upload(std::span<const float> values, std::int64_t rows = 1);
  /// The result is a column.
  Tensor upload(std::span<const std::int32_t> values);

  template <class T>
  std::vector<T> download(const Tensor& tensor) {
    std::vector<T> values(tensor.bytes() / sizeof(T));
    read(tensor, values.data());
    return values;
  }

  /// Lets host code read and change a tensor, which may be absent.
  template <class T = float>
  HostView<T> on_host(Tensor tensor) {
    return {*this, std::move(tensor)};
  }

  // The stream of work.

  /// Returns when all earlier calls have taken effect, as `read` does too.
  virtual void wait() {}
  /// Says that the calls from here to the next `read` will probably repeat, as a decode step's do.
  /// A GPU then captures them in a CUDA graph.
  virtual void begin_step() {}
  /// Whether such a step is open. Code that reads in the middle of one begins it again afterwards.
  virtual bool is_in_step() const { return false; }

  // Measurements.

  /// The memory read bandwidth, in bytes/s.
  virtual double measure_bandwidth() = 0;
  /// The peak rate of the fastest dot product instructions, in operations/s, or 0 if unknown.
  virtual double measure_dot_rate() { return 0; }
  /// Times all operations into `profile`, until it is called with null.
  virtual void set_profile(Profile* /*profile*/) {}
};

/// A tensor's elements in host memory: the tensor itself where that is host memory, and otherwise a
/// downloaded copy. So a loop over views is correct on every device, and costs nothing extra on a
/// CPU.
template <class T>
class HostView {
 public:
  HostView(Device& device, Tensor tensor)
      : device_(device), tensor_(std::move(tensor)), data_(tensor_.data<T>()) {
    if (!tensor_ || device.capabilities().host_memory) return;
    copy_ = device.download<T>(tensor_);
    data_ = copy_.data();
  }
  HostView(const HostView&) = delete;
  HostView& operator=(const HostView&) = delete;

  explicit operator bool() const { return static_cast<bool>(tensor_); }
  std::int64_t rows() const { return tensor_.rows(); }
  std::int64_t cols() const { return tensor_.cols(); }
  /// The start of a row. Only row 0 is valid unless T is the tensor's element type.
  T* operator[](std::int64_t row) const { return data_ + row * cols(); }

  /// Makes the changes visible on the device, and returns the tensor.
  Tensor commit() const {
    if (!copy_.empty()) device_.write(tensor_, copy_.data());
    return tensor_;
  }

 private:
  Device& device_;
  Tensor tensor_;
  std::vector<T> copy_;
  T* data_;
};

}  // namespace kbit
