// Reads GGUF, versions 2 and 3, in little-endian order:
//
//   "GGUF" | version | tensor count | key count | keys | tensor table | padding | tensor data
//
// A file may have up to 2^16 keys, arrays of up to 2^24 items, and 2^20 tensors of up to 4
// dimensions, with names of up to 200 bytes. Nothing is allocated for a size that the file is too
// short to hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "formats/gguf/keys.h"
#include "formats/gguf/types.h"
#include "formats/safetensors.h"

namespace kbit::gguf {

/// A tensor as it lies in a GGUF file.
struct MappedTensor {
  /// Returns a float tensor as it is. A quantized one becomes uint8, and its last dimension counts
  /// the bytes of a row.
  StoredTensor stored() const;

  std::string name;
  Type type{};
  /// The shape, outermost dimension first as in PyTorch. No dimension is 0.
  std::vector<std::int64_t> shape;
  std::span<const std::byte> bytes;
  /// Keeps `bytes` alive.
  std::shared_ptr<const MappedFile> file;
  SharedPath path;
};

/// A GGUF file, or all parts of a split one. Opening maps the files and validates their headers,
/// and touches no tensor data. A tensor type that kbit cannot dequantize is refused.
class Reader {
 public:
  /// `parts` are in order, and the keys are those of the first.
  explicit Reader(std::span<const fs::path> parts);
  explicit Reader(const fs::path& path) : Reader(std::span(&path, 1)) {}

  /// The path of the first part.
  const fs::path& path() const { return path_; }
  const Keys& keys() const { return *keys_; }
  const std::map<std::string, MappedTensor, std::less<>>& tensors() const { return tensors_; }
  /// Returns null if there is no such tensor.
  const MappedTensor* find(std::string_view name) const;

 private:
  fs::path path_;
  /// Keeps the keys alive.
  std::shared_ptr<const MappedFile> first_;
  std::optional<Keys> keys_;
  std::map<std::string, MappedTensor, std::less<>> tensors_;
};

}  // namespace kbit::gguf
