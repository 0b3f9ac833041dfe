#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/request_memory.h"
#include "server/dispatcher.h"
#include "server/served_model.h"

namespace kbit {

/// One base model and its adapters by name, for any number of threads at once.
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
  /// What the model, its KV cache and its adapters leave of the host's budget.
  const std::shared_ptr<RequestMemory>& request_memory() const;
  /// Why it cannot go on, if it cannot.
  std::exception_ptr failure() const;
  /// Says that the process was asked to end.
  void expect_end() const;
  /// The first serves requests that name none.
  Models models() const;
  /// Null if there is none.
  std::shared_ptr<const ServedModel> find(const std::string& name) const;

  /// Requests under way keep the adapter that they started with, here and when it is unloaded.
  void load_adapter(const LoraModule& module, bool may_replace);
  /// False if no adapter has this name.
  bool unload_adapter(const std::string& name);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kbit
