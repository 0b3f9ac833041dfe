#pragma once

namespace kbit::text {

/// Which parts of a text get a prefix.
enum class Prefixed { all, first, none };

}  // namespace kbit::text
