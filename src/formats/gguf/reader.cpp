#include "formats/gguf/reader.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/strings.h"
#include "formats/byte_reader.h"
#include "formats/file_checks.h"

namespace kbit::gguf {
namespace {

constexpr std::uint64_t kMaxTensors = 1 << 20;
constexpr size_t kMaxNameBytes = 200;
constexpr std::uint32_t kMaxDimensions = 4;
constexpr std::uint64_t kMaxElements = std::uint64_t{1} << 48;

/// One file of a model.
struct Part {
  std::shared_ptr<const MappedFile> file;
  Keys keys;
  std::vector<MappedTensor> tensors;
};

void check_magic_and_version(ByteReader& bytes) {
  const std::string_view magic = bytes.rest().substr(0, 4);
  if (magic == "lmgg" || magic == "fmgg" || magic == "tjgg") {
    throw error("it is in GGML's format, which came before GGUF")
        .cure("use a GGUF file of the model");
  }
  if (magic.empty()) throw error("it is empty");
  if (magic != "GGUF") throw error("it does not begin with \"GGUF\"");
  const auto version = bytes.skip(magic.size()).read<std::uint32_t>();
  if (version == 2 << 24 || version == 3 << 24)
    throw error("it is big-endian").cure("use the little-endian file of the model");
  if (version != 2 && version != 3) {
    throw error("it is version {} of GGUF, and kbit reads versions 2 and 3", version)
        .cure("use another file of the model");
  }
}

std::int64_t alignment_of(const Keys& keys) {
  const std::int64_t alignment = keys.find<std::int64_t>("general.alignment").value_or(32);
  if (alignment < 8 || alignment > 1 << 30 || !std::has_single_bit<std::uint64_t>(alignment))
    throw error("general.alignment is {}, not a power of two from 8 to 2^30", alignment);
  return alignment;
}

/// A row of the tensor table. Its offset counts from the start of the data.
struct TableRow {
  MappedTensor tensor;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

TableRow read_table_row(ByteReader& bytes) {
  const std::string_view name = read_string(bytes);
  if (name.size() > kMaxNameBytes)
    throw error("the name of tensor '{:.40}...' has more than {} bytes", name, kMaxNameBytes);
  MappedTensor tensor{.name = std::string(name)};
  const auto dimensions = bytes.read<std::uint32_t>();
  if (dimensions > kMaxDimensions) {
    throw error("tensor '{}' has {} dimensions, and the limit is {}", tensor.name, dimensions,
                kMaxDimensions);
  }
  std::uint64_t elements = 1;
  for (std::uint32_t i = 0; i < dimensions; ++i) {
    const auto size = bytes.read<std::uint64_t>();
    if (size == 0 || size > kMaxElements / elements)
      throw error("tensor '{}' has the impossible dimension {}", tensor.name, size);
    elements *= size;
    tensor.shape.insert(tensor.shape.begin(), static_cast<std::int64_t>(size));
  }
  if (tensor.shape.empty()) tensor.shape = {1};
  tensor.type = Type{bytes.read<std::uint32_t>()};
  if (!is_known(tensor.type)) {
    throw error("tensor '{}' has the type {}, which kbit does not read", tensor.name,
                name_of(tensor.type))
        .cure("use another quantization of the model, such as Q4_K_M, IQ4_XS or Q8_0");
  }
  if (tensor.shape.back() % block_size(tensor.type) != 0) {
    throw error("tensor '{}' has rows of {} values, but its type {} has blocks of {}", tensor.name,
                tensor.shape.back(), name_of(tensor.type), block_size(tensor.type));
  }
  const std::uint64_t size = bytes_of(tensor.type, static_cast<std::int64_t>(elements));
  return {std::move(tensor), bytes.read<std::uint64_t>(), size};
}

Part parse_part(const std::shared_ptr<const MappedFile>& file, const fs::path& path) {
  const std::span<const std::byte> content = file->bytes();
  ByteReader bytes(as_chars(content), "the file is cut short: its header");
  check_magic_and_version(bytes);
  const auto count = bytes.read<std::uint64_t>();
  if (count > kMaxTensors)
    throw error("it lists {} tensors, and the limit is {}", count, kMaxTensors);
  const auto key_count = bytes.read<std::uint64_t>();
  Part part{file, Keys(bytes, key_count, path.string())};
  std::vector<TableRow> table;
  while (table.size() < count) table.push_back(read_table_row(bytes));

  const std::int64_t alignment = alignment_of(part.keys);
  const std::uint64_t start = round_up(std::ssize(content) - std::ssize(bytes.rest()), alignment);
  const SharedPath shared_path(path);
  std::uint64_t end = 0;
  for (auto& [tensor, offset, size] : table) {
    if (offset < end || offset > 4 * kMaxElements || offset % alignment != 0) {
      throw error("tensor '{}' has the offset {}, which is unaligned or overlaps another tensor",
                  tensor.name, offset);
    }
    end = offset + size;
    if (start + end > content.size()) {
      throw error("the file is cut short in tensor '{}': it has {} bytes, and should have {}",
                  tensor.name, content.size(),
                  start + std::max(end, table.back().offset + table.back().size));
    }
    tensor.bytes = content.subspan(start + offset, size);
    tensor.file = file;
    tensor.path = shared_path;
    part.tensors.push_back(std::move(tensor));
  }
  return part;
}

Part read_part(const fs::path& path) {
  reject_lfs_pointer(path);
  const auto file = std::make_shared<const MappedFile>(path);
  try {
    return parse_part(file, path);
  } catch (const Error& failure) {
    throw unreadable_file(path, failure);
  }
}

void check_place_in_split(const Keys& keys, const fs::path& path, size_t index, size_t parts) {
  // A file that was merged from parts has a count of 0.
  const auto count = std::max<std::int64_t>(keys.find<std::int64_t>("split.count").value_or(1), 1);
  const std::uint64_t number = keys.find<std::int64_t>("split.no").value_or(0);
  if (number == index && std::cmp_equal(count, parts)) return;
  throw error("{} is part {} of {}, but by its name it is part {} of {}", path.string(), number + 1,
              count, index + 1, parts)
      .cure("keep the parts of a split file together, with names that end in -{:05}-of-{:05}.gguf",
            number + 1, count);
}

}  // namespace

StoredTensor MappedTensor::stored() const {
  StoredTensor tensor{name, float_type(type).value_or(DType::uint8), shape, bytes, file, path};
  if (!float_type(type)) tensor.shape.back() = bytes_of(type, shape.back());
  return tensor;
}

Reader::Reader(std::span<const fs::path> parts) : path_(parts.front()) {
  constexpr const char* kCure = "take all parts from one version of the file";
  for (size_t index = 0; index < parts.size(); ++index) {
    Part part = read_part(parts[index]);
    check_place_in_split(part.keys, parts[index], index, parts.size());
    for (MappedTensor& tensor : part.tensors) {
      const auto [place, is_new] = tensors_.try_emplace(tensor.name);
      if (!is_new) {
        throw error("{} repeats tensor '{}'", parts[index].string(), tensor.name)
            .cure("{}", parts.size() > 1 ? kCure : kConvertAgain);
      }
      place->second = std::move(tensor);
    }
    if (index > 0) continue;
    first_ = std::move(part.file);
    keys_ = std::move(part.keys);
  }
  const auto listed = keys().find<std::int64_t>("split.tensors.count");
  if (parts.size() > 1 && listed && *listed != std::ssize(tensors_)) {
    throw error("the parts of {} hold {} tensors, but split.tensors.count is {}", path_.string(),
                tensors_.size(), *listed)
        .cure("{}", kCure);
  }
}

const MappedTensor* Reader::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found != tensors_.end() ? &found->second : nullptr;
}

}  // namespace kbit::gguf
