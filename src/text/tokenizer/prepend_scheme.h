#pragma once

namespace kbit::text {

/// Which parts of a text get a prefix.
enum class PrependScheme { all, first, none };

}  // namespace kbit::text
