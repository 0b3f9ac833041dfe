// Where the bands of a weight come from.
#pragma once

#include <cstdint>
#include <map>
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

/// One row with the same value throughout.
class ConstantRow final : public WeightSource {
 public:
  ConstantRow(float value, DType dtype, std::int64_t cols);

  HostMatrix read(std::int64_t /*first_row*/, std::int64_t /*count*/) override {
    return {values_.data(), dtype(), 1, cols()};
  }

 private:
  std::vector<std::byte> values_;
};

/// Random weights for benchmarks, drawn from a pool that is made once.
class DummyWeights {
 public:
  class Source final : public WeightSource {
   public:
    Source(DummyWeights& pool, DType dtype, std::int64_t rows, std::int64_t cols)
        : WeightSource(dtype, rows, cols), pool_(pool) {}

    HostMatrix read(std::int64_t /*first_row*/, std::int64_t count) override {
      return {pool_.take(dtype(), count * cols()), dtype(), count, cols()};
    }

   private:
    DummyWeights& pool_;
  };

 private:
  const std::byte* take(DType dtype, std::int64_t count);

  std::map<DType, std::vector<std::byte>> pools_;
  Random random_{0};
};

}  // namespace kbit
