// The safetensors format: a length, a JSON header, and the bytes of each tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/files.h"
#include "base/range.h"

namespace kbit {

/// The path of a tensor's file. Copies share their memory, since a mixture of experts can have
/// hundreds of thousands of tensors.
class SharedPath {
 public:
  SharedPath() = default;
  explicit SharedPath(const fs::path& path) : text_(std::make_shared<std::string>(path.string())) {}

  std::string string() const { return text_ ? *text_ : std::string(); }
  bool operator==(const SharedPath& other) const { return string() == other.string(); }

 private:
  std::shared_ptr<const std::string> text_;
};

/// The values of a matrix that do not lie in its file in their order.
class GatheredRows {
 public:
  virtual ~GatheredRows() = default;

  /// Writes whole rows. Many threads may call it at once.
  virtual void read(Range rows, float* values) const = 0;
};

/// A tensor as it lies in a file: little-endian, row-major, and not necessarily aligned.
struct StoredTensor {
  std::string name;
  DType dtype{};
  std::vector<std::int64_t> shape;
  std::span<const std::byte> bytes;
  /// Keeps `bytes` alive.
  std::shared_ptr<const MappedFile> file;
  SharedPath path;
  /// Unless null, this gives the values, and `bytes` are only some of those that they come from. An
  /// unquantized embedding never has it.
  std::shared_ptr<const GatheredRows> gathered;
};

/// Maps a file and validates its header, touching none of the data. The tensors are in file order.
std::vector<StoredTensor> read_safetensors(const fs::path& path);

struct TensorHeader {
  std::string name;
  DType dtype{};
  std::vector<std::int64_t> shape;
};

/// Writes a file without holding its tensors in memory. Nothing appears at `path` until `commit`.
class SafetensorsWriter {
 public:
  /// `tensors` are in the order in which they will be written.
  SafetensorsWriter(fs::path path, const std::vector<TensorHeader>& tensors,
                    const std::map<std::string, std::string>& metadata = {});

  /// Appends to the data. A piece may begin and end anywhere, inside a tensor too.
  void write(std::span<const std::byte> bytes);
  /// Every byte of every tensor must have been written.
  void commit();

 private:
  AtomicFile file_;
  std::uint64_t remaining_ = 0;
};

}  // namespace kbit
