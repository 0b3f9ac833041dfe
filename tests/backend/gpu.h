#pragma once

#include <optional>

#include "backend/cuda/cuda_backend.h"
#include "base/os/machine.h"
#include "support/support.h"

namespace kbit::test {

/// `make test-gpu` sets KBIT_MODULES to the real ones.
inline bool has_real_gpu() {
  static const bool kIsSet = environment("KBIT_MODULES").has_value();
  return kIsSet;
}

/// Tests of any GPU: the real one if there is one, and otherwise the emulated.
class OnGpu : public testing::Test {
 protected:
  OnGpu() {
    if (!has_real_gpu()) module_.emplace("KBIT_MODULES", KBIT_EMULATED_MODULES);
  }

 private:
  TempFolder cache_;
  ScopedVariable cache_home_{"XDG_CACHE_HOME", cache_.path().string()};
  std::optional<ScopedVariable> module_;
};

/// Tests that need the emulated device's settings or its checks.
class OnEmulatedGpu : public OnGpu {
 protected:
  void SetUp() override {
    if (has_real_gpu()) GTEST_SKIP() << "needs the emulated device";
  }
};

}  // namespace kbit::test
