// Locates kbit's installed files.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace kbit {

/// Returns the folder that contains `bin` and `lib`, found from the binary that holds this code.
std::filesystem::path installation_folder();
/// Returns the executable that holds this code or, from a library, the installed `kbit`.
std::filesystem::path program_path();
/// Returns the Python interpreter, if kbit runs from its Python package.
std::optional<std::string> python_path();

}  // namespace kbit
