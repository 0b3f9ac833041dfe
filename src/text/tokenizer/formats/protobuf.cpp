#include "text/tokenizer/formats/protobuf.h"

#include <cstring>

#include "base/error.h"

namespace kbit::text {
namespace {

Error malformed_message(std::string_view fault) {
  return error("the content is not a protocol buffer: {}", fault)
      .cure("fetch the file again, or check tokenizer_class in tokenizer_config.json");
}

std::string_view take_bytes(std::string_view& message, std::uint64_t count) {
  if (count > message.size()) throw malformed_message("it ends inside a field");
  const std::string_view bytes = message.substr(0, count);
  message.remove_prefix(count);
  return bytes;
}

std::uint64_t take_varint(std::string_view& message) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<unsigned char>(take_bytes(message, 1).front());
    value |= std::uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  throw malformed_message("a number has more than 64 bits");
}

std::uint64_t take_fixed(std::string_view& message, size_t size) {
  std::uint64_t value = 0;
  std::memcpy(&value, take_bytes(message, size).data(), size);
  return value;
}

}  // namespace

std::optional<ProtobufField> take_field(std::string_view& message) {
  if (message.empty()) return {};
  const std::uint64_t tag = take_varint(message);
  const std::uint64_t number = tag >> 3;
  switch (tag & 7) {
    case 0:
      return ProtobufField{number, take_varint(message)};
    case 1:
      return ProtobufField{number, take_fixed(message, 8)};
    case 2:
      return ProtobufField{number, 0, take_bytes(message, take_varint(message))};
    case 5:
      return ProtobufField{number, take_fixed(message, 4)};
    default:
      throw malformed_message(fmt::format("a field has the wire type {}", tag & 7));
  }
}

}  // namespace kbit::text
