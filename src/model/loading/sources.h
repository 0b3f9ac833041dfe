// Sources of weights. Each is read in bands of rows, so that no matrix need be resident whole.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "backend/matrix.h"
#include "base/random.h"
#include "base/range.h"
#include "formats/safetensors.h"

namespace kbit {

/// Reads a whole source as float32.
std::vector<float> read_all(WeightSource& source);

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

/// Another source, rounded to `dtype`.
class CastSource final : public WeightSource {
 public:
  CastSource(std::unique_ptr<WeightSource> source, DType dtype);

  HostMatrix read(std::int64_t first_row, std::int64_t count) override;

 private:
  std::unique_ptr<WeightSource> source_;
  std::vector<std::byte> band_;
};

/// Some rows of another source.
class RowRange final : public WeightSource {
 public:
  RowRange(WeightSource& whole, std::int64_t first_row, std::int64_t rows)
      : WeightSource(whole.dtype(), rows, whole.cols()), whole_(whole), first_row_(first_row) {}

  HostMatrix read(std::int64_t first_row, std::int64_t count) override {
    return whole_.read(first_row_ + first_row, count);
  }

 private:
  WeightSource& whole_;
  std::int64_t first_row_;
};

/// Some columns of some runs of rows of another source.
class SlicedSource final : public WeightSource {
 public:
  /// `runs` must outlive it.
  SlicedSource(WeightSource& whole, std::span<const Range> runs, Range columns);

  HostMatrix read(std::int64_t first_row, std::int64_t count) override;

 private:
  WeightSource& whole_;
  std::span<const Range> runs_;
  std::int64_t first_col_;
  std::vector<std::byte> band_;
};

/// The transpose of another source, which stays in memory whole for as long as this one exists.
class TransposedSource final : public WeightSource {
 public:
  explicit TransposedSource(std::unique_ptr<WeightSource> source);

  HostMatrix read(std::int64_t first_row, std::int64_t count) override;

 private:
  std::unique_ptr<WeightSource> source_;
  HostMatrix whole_;
  std::vector<std::byte> band_;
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

  /// Random codes in any scheme. The DummyWeights must outlive the result.
  std::shared_ptr<const quant::QuantizedSource> quantized(const QuantScheme& scheme,
                                                          std::int64_t rows, std::int64_t cols);

 private:
  const std::byte* take(DType dtype, std::int64_t count);

  std::map<DType, std::vector<std::byte>> pools_;
  std::vector<std::uint8_t> random_bytes_;
  Random random_{0};
};

}  // namespace kbit
