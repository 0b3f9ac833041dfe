// Just enough of ZIP and ZIP64 to find where uncompressed entries lie, so that they can stay
// mapped.
#pragma once

#include <map>
#include <string_view>

namespace kbit::pytorch {

/// The content of each entry by name. Both are views into the archive.
using ZipEntries = std::map<std::string_view, std::string_view>;

/// Reads only headers, so checksums are not verified. An Error says what is wrong, and leaves it to
/// the caller to name the file.
ZipEntries read_zip(std::string_view archive);

}  // namespace kbit::pytorch
