#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"
#include "formats/safetensors_header.h"

namespace kbit {

/// Streams tensors into `model.safetensors`, or into numbered shards with an index, named as
/// transformers names them. A shard's header is written last, into room left for it, so a tensor's
/// shape need not be known before its turn. No file has its final name until `commit`.
class CheckpointWriter {
 public:
  /// Returns the most header bytes that a tensor of this name needs, at up to 8 dimensions.
  static size_t header_bytes_for(const std::string& name);

  /// `max_shard_bytes` counts tensor data; a larger tensor gets a shard to itself. With the sum of
  /// `header_bytes_for` over all tensors as `header_room_per_shard`, only data ever fills a shard.
  CheckpointWriter(fs::path folder, std::uint64_t max_shard_bytes, size_t header_room_per_shard);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  ~CheckpointWriter();

  /// Starts a new shard unless the next tensors, `bytes` in total, fit into the current one.
  void keep_together(std::uint64_t bytes);
  /// Starts a tensor. The previous one must be complete, and dtypes may come in any order.
  void begin(TensorHeader tensor);
  /// Appends to the tensor that was begun last.
  void write(std::span<const std::byte> bytes);
  /// Returns the bytes of tensor data. There must be at least one tensor.
  std::uint64_t commit();

 private:
  std::uint64_t shard_bytes() const { return entries_.empty() ? 0 : entries_.back().end; }
  /// The length of every shard's header.
  std::uint64_t header_length() const;
  void open_shard();
  void close_shard();

  fs::path folder_;
  std::uint64_t max_shard_bytes_;
  size_t header_room_;

  /// The current path of each shard.
  std::vector<fs::path> shards_;
  std::map<std::string, size_t> shard_of_tensor_;
  std::uint64_t total_bytes_ = 0;
  bool committed_ = false;

  // The open shard. There is none while `entries_` is empty.
  Descriptor file_;
  std::vector<HeaderEntry> entries_;
  size_t header_used_ = 0;
  std::uint64_t unwritten_ = 0;
};

}  // namespace kbit
