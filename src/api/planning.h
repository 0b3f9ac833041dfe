// The steps that every command on a model starts with.
#pragma once

#include <memory>
#include <string>

#include "formats/repository.h"
#include "kbit/checkpoint.h"
#include "model/plan.h"

namespace kbit {

/// A model whose options and config have been checked. No weights have been fetched yet.
struct OpenedModel {
  OpenedModel(const std::string& model, const LoadOptions& options, Policy checked_policy);

  /// Fetches the weight files and reads their headers, unless the weights are dummies. Logs the
  /// plan's warnings.
  LoadPlan plan() const;
  /// Whether `plan` would download weights.
  bool needs_download() const;
  /// What the plan will be if the checkpoint is as its config says.
  LoadPlan plan_from_config() const;

  ModelInfo describe(const LoadPlan& plan, const MemoryEstimate& memory) const;

  Policy policy;
  std::unique_ptr<Backend> backend;
  Repository repository;
  Config config;
  Architecture architecture;
};

}  // namespace kbit
