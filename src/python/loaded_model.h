#pragma once

#include <memory>

#include <malloc.h>
#include <unistd.h>

#include "base/error.h"
#include "kbit/model.h"

namespace kbit::python {

/// A model, which belongs to the process that loaded it: `fork` leaves its threads behind.
class LoadedModel {
 public:
  explicit LoadedModel(Model model) : model_(std::make_unique<Model>(std::move(model))) {}
  LoadedModel(LoadedModel&&) = default;
  ~LoadedModel() {
    if (!model_) return;
    // A child would wait for those threads for ever.
    if (getpid() != process_) [[maybe_unused]]
      const Model* left = model_.release();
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
