#include "formats/checkpoint_writer.h"

#include <algorithm>
#include <cstdio>
#include <random>
#include <utility>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/utf8.h"

namespace kbit {
namespace {

// The header bytes that the braces, the metadata and the padding take.
constexpr size_t kFixedHeaderBytes = 48;

void seek_in_shard(const Descriptor& file, std::uint64_t offset, const fs::path& path) {
  if (lseek(file.get(), static_cast<off_t>(offset), SEEK_SET) < 0) {
    throw system_error("cannot write {}", path.string());
  }
}

}  // namespace

size_t CheckpointWriter::header_bytes_for(const std::string& name) {
  // Keys and punctuation take 46 bytes, the type 7 and the offsets 38. The product of a shape has
  // at most 19 digits, so 8 extents take at most 35 with their commas.
  constexpr size_t kBesideName = 128;
  constexpr size_t kLongestEscape = 6;
  const size_t escapes =
      std::ranges::count_if(name, [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; });
  return kBesideName + name.size() + kLongestEscape * escapes;
}

CheckpointWriter::CheckpointWriter(fs::path folder, std::uint64_t max_shard_bytes,
                                   size_t header_room_per_shard)
    : folder_(std::move(folder)),
      max_shard_bytes_(max_shard_bytes),
      header_room_(std::min<size_t>(header_room_per_shard, kMaxHeaderBytes - kFixedHeaderBytes)) {}

CheckpointWriter::~CheckpointWriter() {
  if (committed_) return;
  for (const fs::path& shard : shards_) unlink(shard.c_str());
}

void CheckpointWriter::keep_together(std::uint64_t bytes) {
  KBIT_CHECK(unwritten_ == 0 && !committed_);
  if (shard_bytes() + bytes > max_shard_bytes_) close_shard();
}

void CheckpointWriter::begin(TensorHeader tensor) {
  constexpr size_t kMaxRank = 8;
  const size_t header_bytes = header_bytes_for(tensor.name);
  KBIT_CHECK(tensor.shape.size() <= kMaxRank && header_bytes <= header_room_);
  utf8::require_valid(tensor.name, "a tensor's name");
  if (shard_of_tensor_.contains(tensor.name)) {
    throw error("cannot write a tensor named '{}': the name is taken", tensor.name);
  }
  const std::uint64_t bytes = stored_bytes(tensor);
  keep_together(bytes);
  if (header_used_ + header_bytes > header_room_) close_shard();
  if (entries_.empty()) open_shard();

  shard_of_tensor_[tensor.name] = shards_.size() - 1;
  entries_.push_back({std::move(tensor), shard_bytes(), shard_bytes() + bytes});
  header_used_ += header_bytes;
  total_bytes_ += bytes;
  unwritten_ = bytes;
}

void CheckpointWriter::write(std::span<const std::byte> bytes) {
  KBIT_CHECK(!entries_.empty() && bytes.size() <= unwritten_);
  file_.write_all(bytes, shards_.back().native());
  unwritten_ -= bytes.size();
}

std::uint64_t CheckpointWriter::commit() {
  KBIT_CHECK(unwritten_ == 0 && !shards_.empty() && !committed_);
  close_shard();
  const size_t count = shards_.size();
  for (size_t i = 0; i < count; ++i) {
    const fs::path path =
        folder_ / (count == 1 ? "model.safetensors"
                              : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, count));
    if (std::rename(shards_[i].c_str(), path.c_str()) != 0) {
      throw system_error("cannot write {}", path.string());
    }
    shards_[i] = path;
  }
  if (count > 1) {
    nlohmann::json index;
    index["metadata"]["total_size"] = total_bytes_;
    for (const auto& [name, shard] : shard_of_tensor_) {
      index["weight_map"][name] = shards_[shard].filename().string();
    }
    write_file(folder_ / "model.safetensors.index.json", index.dump(2) + "\n");
  }
  committed_ = true;
  return total_bytes_;
}

std::uint64_t CheckpointWriter::header_length() const {
  return round_up(kFixedHeaderBytes + header_room_, 8);
}

void CheckpointWriter::open_shard() {
  const fs::path path =
      folder_ / fmt::format("shard-{}.{:08x}.tmp", shards_.size() + 1, std::random_device()());
  file_ = Descriptor::open(path, O_WRONLY | O_CREAT | O_EXCL);
  shards_.push_back(path);
  seek_in_shard(file_, sizeof(std::uint64_t) + header_length(), path);
}

void CheckpointWriter::close_shard() {
  if (entries_.empty()) return;
  const fs::path& path = shards_.back();
  const std::uint64_t length = header_length();
  std::string header = format_safetensors_header(entries_, {{"format", "pt"}});
  KBIT_CHECK(header.size() <= length);
  header.resize(length, ' ');

  seek_in_shard(file_, 0, path);
  file_.write_all(std::as_bytes(std::span(&length, 1)), path.native());
  file_.write_all(std::as_bytes(std::span(header)), path.native());
  if (fsync(file_.get()) != 0) {
    throw system_error("cannot write {}", path.string()).cure("check that its disk has room");
  }
  file_ = Descriptor();
  entries_.clear();
  header_used_ = 0;
}

}  // namespace kbit
