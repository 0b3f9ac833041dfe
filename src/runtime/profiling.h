#pragma once

#include <vector>

#include "backend/backend.h"
#include "kbit/model.h"

namespace kbit {

/// Times a back end's operations while it lasts.
class Profiling {
 public:
  explicit Profiling(Backend& backend) : backend_(backend) { backend_.set_profile(&profile_); }
  Profiling(const Profiling&) = delete;
  Profiling& operator=(const Profiling&) = delete;
  ~Profiling() { backend_.set_profile(nullptr); }

  std::vector<OperationShare> shares();

 private:
  Backend& backend_;
  Profile profile_;
};

}  // namespace kbit
