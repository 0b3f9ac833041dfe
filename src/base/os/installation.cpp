#include "base/os/installation.h"

#include <dlfcn.h>
#include <link.h>

#include "base/files.h"
#include "base/os/machine.h"
#include "kbit/runtime.h"

namespace kbit {
namespace {

struct Embedder {
  std::string folder;
  std::string python;
} embedder;

/// Returns the shared library that holds this code, or an empty path if the executable holds it.
fs::path own_library() {
  Dl_info symbol{};
  void* map = nullptr;
  const bool is_known = dladdr1(&embedder, &symbol, &map, RTLD_DL_LINKMAP) != 0;
  return is_known ? static_cast<const link_map*>(map)->l_name : "";
}

}  // namespace

void set_installation(const std::string& folder, const std::string& python) {
  embedder = {folder, python};
}

fs::path installation_folder() {
  if (!embedder.folder.empty()) return embedder.folder;
  const fs::path library = own_library();
  std::error_code unknown;
  return fs::canonical(library.empty() ? "/proc/self/exe" : library, unknown)
      .parent_path()
      .parent_path();
}

fs::path program_path() {
  return own_library().empty() ? fs::read_symlink("/proc/self/exe")
                               : installation_folder() / "bin" / "kbit";
}

std::optional<std::string> python_path() {
  return embedder.python.empty() ? environment("KBIT_PYTHON") : embedder.python;
}

}  // namespace kbit
