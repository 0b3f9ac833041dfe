#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/request_memory.h"
#include "runtime/model_state.h"
#include "server/dispatcher.h"
#include "server/response_store.h"
#include "server/served_model.h"

namespace kbit {

/// One base model and its LoRA adapters, by name. Thread-safe.
class Service {
 public:
  using Models = std::vector<std::shared_ptr<const ServedModel>>;

  /// If the model of that name is an adapter, it comes first, and its base is served too.
  Service(const std::string& name, const ServeOptions& given);

  const ModelInfo& info() const { return base_->info; }
  int hidden_size() const { return opened_.architecture.spec.hidden_size; }
  Dispatcher& dispatcher() const { return *dispatcher_; }
  /// The host memory that the model, its KV cache and its adapters leave for requests.
  const std::shared_ptr<RequestMemory>& request_memory() const { return request_memory_; }
  server::ResponseStore& responses() const { return *responses_; }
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
  /// An adapter that has been checked, and whose weights are still in their file.
  struct PendingAdapter {
    std::shared_ptr<ServedModel> model;
    AdapterPlan plan;
    /// The memory that it takes, with a score head that has been taken out of `plan`.
    std::uint64_t bytes;
    /// The adapter's reservation in the request memory, if it needs one.
    std::shared_ptr<void> room;
  };

  /// `adapted` is the base with the adapter, and has planned it.
  PendingAdapter check_adapter(const OpenedModel& adapted, std::vector<std::string> names);
  PendingAdapter check_adapter(const std::string& path, std::vector<std::string> names);
  /// The base without any adapter. Null if the adapter of MODEL has made it another model.
  std::shared_ptr<ServedModel> describe_base();
  std::shared_ptr<const ServedModel> load(PendingAdapter pending);

  ServeOptions options_;
  OpenedModel opened_;
  std::string base_name_;
  std::unique_ptr<Model::State> base_;
  std::optional<LoadPlan> plan_;
  std::shared_ptr<RequestMemory> request_memory_;
  std::unique_ptr<server::ResponseStore> responses_;
  std::unique_ptr<Dispatcher> dispatcher_;

  /// Held while an adapter loads. It guards the next three members.
  std::mutex loading_;
  ServedVocabularies vocabularies_;
  AdapterMemory adapter_memory_;
  std::uint64_t adapter_budget_ = 0;

  mutable std::mutex listing_;
  Models models_;
};

}  // namespace kbit
