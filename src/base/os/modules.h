// Modules are shared libraries, loaded with dlopen, that hold the code whose dependencies (MPI,
// CUDA) a machine may lack. They are in the installation's `lib` folder, or in $KBIT_MODULES.
#pragma once

#include <filesystem>
#include <string_view>

namespace kbit {

inline constexpr const char* kModulesVariable = "KBIT_MODULES";

std::filesystem::path module_path(std::string_view name);

struct Module {
  std::string_view name;
  /// The cures to suggest if the module was not built, and if its dependencies are missing.
  const char* if_not_built;
  const char* if_not_loaded;
  /// Whether to load with RTLD_GLOBAL, for libraries whose own plug-ins need their symbols.
  bool shares_symbols = false;

  /// Returns a function of the module. The module is loaded on first use, and never unloaded.
  template <class Function>
  Function* function(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol));
  }
  void* address_of(const char* symbol) const;
};

}  // namespace kbit
