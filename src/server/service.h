#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/request_memory.h"
#include "server/dispatcher.h"
#include "server/served_model.h"

namespace kbit {

/// One base model and its LoRA adapters, by name. Thread-safe.
class Service {
 public:
  using Models = std::vector<std::shared_ptr<const ServedModel>>;

  /// If `model` is an adapter, it comes first, and its base is served too.
  Service(const std::string& model, const ServeOptions& options);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service();

  const ModelInfo& info() const;
  Dispatcher& dispatcher() const;
  /// The host memory that the model, its KV cache and its adapters leave for requests.
  const std::shared_ptr<RequestMemory>& request_memory() const;
  /// The engine's or a rank's fatal error, or null.
  std::exception_ptr failure() const;
  /// Tells the ranks that the process is shutting down.
  void expect_end() const;
  /// All models. The first is the default for requests that name none.
  Models models() const;
  /// Returns null if no model has this name.
  std::shared_ptr<const ServedModel> find(const std::string& name) const;

  /// In-flight requests keep the adapter that they started with, even if it is replaced or
  /// unloaded.
  void load_adapter(const LoraModule& module, bool may_replace);
  /// Returns false if no adapter has this name.
  bool unload_adapter(const std::string& name);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kbit
