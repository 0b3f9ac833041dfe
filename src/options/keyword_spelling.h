#pragma once

#include <string>
#include <string_view>

namespace kbit::options {

/// The OptionSpeller of the Python package: `--max-tokens` becomes `max_tokens=`, `--device cpu`
/// becomes `device="cpu"`, and `--no-packing` becomes `packing=False`. Shell commands in backticks
/// and options that Python lacks stay as they are.
const std::string& spell_as_keywords(std::string_view literal);

}  // namespace kbit::options
