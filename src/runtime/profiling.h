#pragma once

#include <vector>

#include "backend/backend.h"
#include "kbit/model.h"

namespace kbit {

/// Times a back end's operations during its lifetime.
class ScopedProfile {
 public:
  explicit ScopedProfile(Backend& backend) : backend_(backend) { backend_.set_profile(&profile_); }
  ScopedProfile(const ScopedProfile&) = delete;
  ScopedProfile& operator=(const ScopedProfile&) = delete;
  ~ScopedProfile() { backend_.set_profile(nullptr); }

  /// Each operation's fraction of the total time, the largest first.
  std::vector<OperationShare> breakdown();

 private:
  Backend& backend_;
  Profile profile_;
};

}  // namespace kbit
