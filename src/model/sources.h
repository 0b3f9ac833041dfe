// Where the bands of a weight come from.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/matrix.h"
#include "base/random.h"
#include "formats/safetensors.h"

namespace kbit {

/// A mapped tensor, cast to `dtype`. Each band's pages leave memory once it has been used.
class StoredSource final : public WeightSource {
 public:
  StoredSource(const StoredTensor& tensor, DType dtype, std::int64_t rows, std::int64_t cols);
  StoredSource(const StoredSource&) = delete;
  StoredSource& operator=(const StoredSource&) = delete;
  ~StoredSource() override;

  HostMatrix read(std::int64_t first_row, std::int64_t count) override;

 private:
  const StoredTensor& tensor_;
  std::span<const std::byte> in_use_;
  std::vector<std::byte> cast_;
};

/// Random weights for benchmarks, drawn from a pool that is made once.
class DummyWeights {
 public:
  explicit DummyWeights(DType dtype) : dtype_(dtype) {}

  class Source final : public WeightSource {
   public:
    Source(DummyWeights& pool, std::int64_t rows, std::int64_t cols)
        : WeightSource(pool.dtype_, rows, cols), pool_(pool) {}

    HostMatrix read(std::int64_t /*first_row*/, std::int64_t count) override {
      return {pool_.take(count * cols()), dtype(), count, cols()};
    }

   private:
    DummyWeights& pool_;
  };

 private:
  const std::byte* take(std::int64_t count);

  DType dtype_;
  std::vector<std::byte> values_;
  Random random_{0};
};

}  // namespace kbit
