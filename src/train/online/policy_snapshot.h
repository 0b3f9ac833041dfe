#pragma once

#include <functional>
#include <vector>

#include "model/adapter/peft_adapter.h"
#include "nn/decoder.h"

namespace kbit::train {

/// The values of an adapter's parameters at an earlier step, on the host. A checkpoint holds no
/// completions, so a run that resumes within a generation batch samples it again from these.
class PolicySnapshot {
 public:
  explicit PolicySnapshot(const PeftAdapter& adapter);
  /// Reads a file that `save` wrote. Throws an Error if it does not match `adapter`.
  PolicySnapshot(const PeftAdapter& adapter, const fs::path& file);

  void save(const fs::path& file) const;
  /// Runs `work` while the adapter has these values, and restores its own however that ends.
  void apply_during(Decoder& decoder, const std::function<void()>& work) const;

 private:
  void apply(Decoder& decoder) const;

  const PeftAdapter& adapter_;
  /// The bytes of each parameter.
  std::vector<std::vector<std::byte>> values_;
};

}  // namespace kbit::train
