// GGUF, version 3: typed keys, a table of tensors, and then their bytes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/files.h"
#include "formats/gguf/keys.h"
#include "formats/gguf/types.h"

namespace kbit::gguf {

/// A metadata value. Readers require the exact type of each key.
using Value =
    std::variant<std::uint32_t, std::int32_t, float, bool, std::string, std::vector<std::int32_t>,
                 std::vector<float>, std::vector<bool>, std::vector<std::string>>;

class Metadata {
 public:
  void add(std::string_view key, const Value& value);
  /// Adds a size or an id, which GGUF stores as unsigned.
  void add_size(std::string_view key, std::int64_t size) {
    add(key, static_cast<std::uint32_t>(size));
  }
  /// Adds a key of another file as it is.
  void copy(std::string_view key, const Keys& from);

 private:
  friend class Writer;

  std::uint64_t count_ = 0;
  std::string bytes_;
};

struct TensorInfo {
  std::string name;
  Type type{};
  /// The shape, outermost dimension first as in PyTorch.
  std::vector<std::int64_t> shape;

  std::uint64_t bytes() const;
};

/// Writes a file without holding its tensors in memory. Nothing appears at `path` until the end.
class Writer {
 public:
  /// `tensors` are in the order in which they will be written. Throws if the disk lacks the room.
  Writer(const fs::path& path, const Metadata& metadata, const std::vector<TensorInfo>& tensors);

  /// Returns the size of the whole file.
  std::uint64_t bytes() const { return bytes_; }
  /// Appends to a tensor. Once that is complete, the next one begins.
  void write(std::span<const std::byte> bytes);
  /// Every byte of every tensor must have been written.
  void commit();

 private:
  AtomicFile file_;
  std::uint64_t bytes_ = 0;
  std::vector<std::uint64_t> sizes_;
  size_t tensor_ = 0;
  std::uint64_t written_ = 0;
};

}  // namespace kbit::gguf
