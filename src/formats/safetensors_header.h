// The JSON header of a safetensors file.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/safetensors.h"

namespace kbit {

/// The format's own limit.
inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;

struct HeaderEntry {
  TensorHeader tensor;
  /// The data offsets, counted from the end of the header.
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

/// The entries in the order of their data, which they cover from 0 without gap or overlap.
/// An Error says what is wrong, and leaves it to the caller to name the file.
std::vector<HeaderEntry> parse_safetensors_header(std::string_view json);

/// Returns the header, padded so that the data begins at a multiple of 8 bytes.
std::string format_safetensors_header(const std::vector<HeaderEntry>& entries,
                                      const std::map<std::string, std::string>& metadata);

/// The size of a tensor's data. Throws if its shape is negative or absurdly large.
std::uint64_t stored_bytes(const TensorHeader& tensor);

}  // namespace kbit
