#include "formats/safetensors.h"

#include <bit>
#include <cstring>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "formats/file_checks.h"
#include "formats/safetensors_header.h"

namespace kbit {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used as they are stored");

constexpr size_t kLengthBytes = sizeof(std::uint64_t);

Error cut_short(const fs::path& path, size_t size, std::string_view expected) {
  return error("{} is cut short: it has {} bytes, and should have {}", path.string(), size,
               expected)
      .cure("{}", cure_for_damaged(path));
}

std::string_view header_text(std::string_view content, const fs::path& path) {
  if (content.size() <= kLengthBytes) throw cut_short(path, content.size(), "at least 10");
  std::uint64_t length = 0;
  std::memcpy(&length, content.data(), kLengthBytes);
  if (length > kMaxHeaderBytes || content[kLengthBytes] != '{') {
    reject_lfs_pointer(path);
    throw error("{} is not a safetensors file: it does not begin with a header", path.string())
        .cure("{}", cure_for_damaged(path));
  }
  if (length > content.size() - kLengthBytes) {
    throw cut_short(path, content.size(), fmt::format("at least {}", kLengthBytes + length));
  }
  return content.substr(kLengthBytes, length);
}

std::vector<HeaderEntry> header_entries(std::string_view header, const fs::path& path) {
  try {
    return parse_safetensors_header(header);
  } catch (const Error& failure) {
    throw unreadable_file(path, failure);
  }
}

}  // namespace

std::vector<StoredTensor> read_safetensors(const fs::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const std::span<const std::byte> content = file->bytes();
  const std::string_view header = header_text(as_chars(content), path);
  std::vector<HeaderEntry> entries = header_entries(header, path);

  const size_t start = kLengthBytes + header.size();
  const std::uint64_t expected = start + (entries.empty() ? 0 : entries.back().end);
  if (content.size() < expected) throw cut_short(path, content.size(), std::to_string(expected));
  if (content.size() > expected) {
    throw error("{} has {} bytes, but its header accounts for only {}", path.string(),
                content.size(), expected)
        .cure("{}", cure_for_damaged(path));
  }

  const SharedPath shared_path(path);
  std::vector<StoredTensor> tensors;
  tensors.reserve(entries.size());
  for (auto& [tensor, begin, end] : entries) {
    tensors.push_back({.name = std::move(tensor.name),
                       .dtype = tensor.dtype,
                       .shape = std::move(tensor.shape),
                       .bytes = content.subspan(start + begin, end - begin),
                       .file = file,
                       .path = shared_path});
  }
  return tensors;
}

SafetensorsWriter::SafetensorsWriter(fs::path path, const std::vector<TensorHeader>& tensors,
                                     const std::map<std::string, std::string>& metadata)
    : file_(std::move(path)) {
  std::vector<HeaderEntry> entries;
  entries.reserve(tensors.size());
  for (const TensorHeader& tensor : tensors) {
    const std::uint64_t begin = remaining_;
    remaining_ += stored_bytes(tensor);
    entries.push_back({tensor, begin, remaining_});
  }
  const std::string header = format_safetensors_header(entries, metadata);
  const std::uint64_t length = header.size();
  KBIT_CHECK(length <= kMaxHeaderBytes);
  file_.write(std::as_bytes(std::span(&length, 1)));
  file_.write(header);
}

void SafetensorsWriter::write(std::span<const std::byte> bytes) {
  KBIT_CHECK(bytes.size() <= remaining_);
  file_.write(bytes);
  remaining_ -= bytes.size();
}

void SafetensorsWriter::commit() {
  KBIT_CHECK(remaining_ == 0);
  file_.commit();
}

}  // namespace kbit
