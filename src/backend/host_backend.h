#pragma once

#include <memory>

#include "backend/arena.h"
#include "backend/backend.h"

namespace kbit {

/// The memory of the back ends that compute on the host.
class HostBackend : public Backend {
 public:
  /// The pool of temporaries grows by at least `chunk_bytes` of address space at a time.
  explicit HostBackend(size_t chunk_bytes = Arena::kHostChunkBytes) : arena_(chunk_bytes) {}

  Capabilities capabilities() const override {
    return {.host_memory = true, .int8_kv_cache = true, .prompt_lookup = true};
  }
  Tensor temporary(DType dtype, std::int64_t rows, std::int64_t cols) override;
  void release_unused_memory() override { arena_.trim(); }
  Tensor allocate(DType dtype, std::int64_t rows, std::int64_t cols) override;
  Tensor borrow(const HostMatrix& table, std::shared_ptr<const void> owner) override;
  void write(const Tensor& target, const void* source) override;
  void read(const Tensor& source, void* target) override;
  void clear(const Tensor& target) override;

 private:
  Arena arena_;
};

}  // namespace kbit
