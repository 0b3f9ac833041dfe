#pragma once

namespace kbit::text {

/// Which segments of a text get a prefix (`prepend_scheme` in tokenizer.json).
enum class PrependScheme { all, first, none };

}  // namespace kbit::text
