#pragma once

#include <memory>
#include <tuple>

#include <malloc.h>
#include <unistd.h>

#include "base/error.h"
#include "kbit/model.h"
#include "python/bindings.h"

namespace kbit::python {

/// A model that only the process that loaded it can use, since `fork` does not copy its threads.
class LoadedModel {
 public:
  explicit LoadedModel(Model model) : model_(std::make_unique<Model>(std::move(model))) {}
  LoadedModel(LoadedModel&&) = default;
  ~LoadedModel() {
    // A forked child leaks the model, since destroying it would wait for threads that are gone.
    if (getpid() != process_) std::ignore = model_.release();
    if (!model_) return;
    // Destruction waits for any call on the same base, which may itself be waiting for the GIL.
    const nb::gil_scoped_release unlocked;
    model_.reset();
    malloc_trim(0);
  }

  Model& get() const {
    if (getpid() == process_) return *model_;
    throw error("the model was loaded before this process was forked")
        .cure("load it in the child, or start processes by the spawn method");
  }

 private:
  std::unique_ptr<Model> model_;
  pid_t process_ = getpid();
};

}  // namespace kbit::python
