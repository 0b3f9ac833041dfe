// Where kbit's own files are.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace kbit {

/// The folder with `bin` and `lib`, found from the file that holds this code.
std::filesystem::path installation_folder();
/// The program that holds this code, or else the installed `kbit`.
std::filesystem::path program_path();
/// The Python package's interpreter, if kbit runs from that package.
std::optional<std::string> python_path();

}  // namespace kbit
