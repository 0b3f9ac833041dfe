// A minimal reader for the wire format of protocol buffers.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace kbit::text {

struct ProtobufField {
  std::uint64_t number = 0;
  /// An integer, a boolean, or the bits of a float.
  std::uint64_t value = 0;
  /// A string, or a nested message.
  std::string_view bytes;
};

/// Takes the first field off `message`, unless that is empty. Throws an Error if it is malformed.
std::optional<ProtobufField> take_field(std::string_view& message);

}  // namespace kbit::text
