#include "formats/gguf/writer.h"

#include <functional>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kbit::gguf {
namespace {

constexpr int kAlignment = 32;

template <class Number>
  requires std::is_arithmetic_v<Number>
void put(std::string& out, Number number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

void put(std::string& out, std::string_view text) {
  put<std::uint64_t>(out, text.size());
  out += text;
}

/// GGUF's tag for the type of a metadata value. The default, 9, is an array.
template <class T>
constexpr std::uint32_t kTag = 9;
template <>
constexpr std::uint32_t kTag<std::uint32_t> = 4;
template <>
constexpr std::uint32_t kTag<std::int32_t> = 5;
template <>
constexpr std::uint32_t kTag<float> = 6;
template <>
constexpr std::uint32_t kTag<bool> = 7;
template <>
constexpr std::uint32_t kTag<std::string> = 8;

template <class T>
void put(std::string& out, const std::vector<T>& items) {
  put(out, kTag<T>);
  put<std::uint64_t>(out, items.size());
  for (const T& item : items) put(out, item);
}

}  // namespace

void Metadata::add(std::string_view key, const Value& value) {
  ++count_;
  put(bytes_, key);
  std::visit(
      [&]<class T>(const T& held) {
        put(bytes_, kTag<T>);
        put(bytes_, held);
      },
      value);
}

void Metadata::copy(std::string_view key, const Keys& from) {
  const Keys::Entry& entry = from.values_.at(key);
  ++count_;
  put(bytes_, key);
  if (entry.is_array) put(bytes_, kTag<std::vector<float>>);
  put(bytes_, entry.tag);
  if (entry.is_array) put(bytes_, entry.count);
  bytes_ += entry.bytes;
}

std::uint64_t TensorInfo::bytes() const {
  return bytes_of(type, shape.back()) *
         std::accumulate(shape.begin(), shape.end() - 1, std::int64_t{1}, std::multiplies<>());
}

Writer::Writer(const fs::path& path, const Metadata& metadata,
               const std::vector<TensorInfo>& tensors)
    : file_(path) {
  std::string header = "GGUF";
  put<std::uint32_t>(header, 3);
  put<std::uint64_t>(header, tensors.size());
  put(header, metadata.count_);
  header += metadata.bytes_;
  for (const TensorInfo& tensor : tensors) {
    put(header, tensor.name);
    put<std::uint32_t>(header, tensor.shape.size());
    for (size_t axis = tensor.shape.size(); axis-- > 0;) put(header, tensor.shape[axis]);
    put(header, static_cast<std::uint32_t>(tensor.type));
    put(header, bytes_);
    bytes_ += round_up(sizes_.emplace_back(tensor.bytes()), kAlignment);
  }
  header.resize(round_up(std::ssize(header), kAlignment));
  bytes_ += header.size();
  require_room(fs::absolute(path).parent_path(), bytes_);
  file_.write(header);
}

void Writer::write(std::span<const std::byte> bytes) {
  KBIT_CHECK(tensor_ < sizes_.size() && written_ + bytes.size() <= sizes_[tensor_]);
  file_.write(bytes);
  written_ += bytes.size();
  if (written_ < sizes_[tensor_]) return;
  file_.write(std::string(round_up(written_, kAlignment) - written_, '\0'));
  written_ = 0;
  ++tensor_;
}

void Writer::commit() {
  KBIT_CHECK(tensor_ == sizes_.size());
  file_.commit();
}

}  // namespace kbit::gguf
