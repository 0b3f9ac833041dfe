// The calibration data of `quantize` and `export`, and the report on held-out text.
#pragma once

#include "convert/calibration/calibrator.h"
#include "kbit/calibration.h"
#include "runtime/opened_model.h"

namespace kbit {

class Calibration {
 public:
  /// Reads the data and samples its windows. It needs no weights.
  Calibration(const OpenedModel& opened, const CalibrationOptions& options, bool holds_out);

  const Windows& windows() const { return windows_; }
  /// Calibration runs on the host, whatever the device.
  cpu::CpuBackend& backend() { return backend_; }
  const Choice<std::uint64_t>& budget() const { return budget_; }

  /// Throws unless `report` will fit the budget, for a checkpoint that is made by `plan`.
  void require_room_to_report(const LoadPlan& plan) const;
  /// Measures the KL divergence of the checkpoint in `folder` on the held-out text.
  CalibrationReport report(const LoadPlan& plan, const fs::path& folder);

 private:
  cpu::CpuBackend backend_;
  Choice<std::uint64_t> budget_;
  Windows windows_;
  Windows held_out_;
};

}  // namespace kbit
