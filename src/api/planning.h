// The steps that every command on a model starts with.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "formats/repository.h"
#include "kbit/checkpoint.h"
#include "model/plan.h"

namespace kbit {

/// A model whose options and config have been checked.
struct OpenedModel {
  OpenedModel(const std::string& model, const LoadOptions& options, Policy checked_policy);

  /// Whether `read_headers` would download weights.
  bool needs_download() const;
  /// Fetches the weight files and reads their headers, unless the weights are dummies.
  void read_headers();
  /// Before `read_headers`, what the plan will be if the checkpoint is as its config says.
  LoadPlan plan(const Policy& under) const;
  LoadPlan plan() const { return plan(policy); }

  ModelInfo describe(const LoadPlan& plan, const MemoryEstimate& memory) const;

  Policy policy;
  std::unique_ptr<Backend> backend;
  Repository repository;
  Config config;
  Architecture architecture;
  std::optional<TensorIndex> tensors;
};

void log_warnings(const LoadPlan& plan);

}  // namespace kbit
