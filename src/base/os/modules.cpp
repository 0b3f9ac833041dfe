#include "base/os/modules.h"

#include <dlfcn.h>

#include "base/error.h"
#include "base/files.h"
#include "base/os/installation.h"
#include "base/os/machine.h"

namespace kbit {

fs::path module_path(std::string_view name) {
  return fs::absolute(environment(kModulesVariable).value_or(installation_folder() / "lib")) /
         fmt::format("libkbit_{}.so", name);
}

void* Module::address_of(const char* symbol) const {
  const fs::path path = module_path(name);
  if (!fs::exists(path))
    throw error("this build of kbit has no {}", path.string())
        .cure("{}", spell_options(if_not_built));
  void* handle = dlopen(path.c_str(), RTLD_NOW | (shares_symbols ? RTLD_GLOBAL : RTLD_LOCAL));
  void* address = handle != nullptr ? dlsym(handle, symbol) : nullptr;
  if (address == nullptr)
    throw error("cannot load {}: {}", path.string(), dlerror())
        .cure("{}", spell_options(if_not_loaded));
  return address;
}

}  // namespace kbit
