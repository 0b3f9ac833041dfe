// What to do about a model that does not fit its memory budget.
#pragma once

#include <optional>
#include <utility>

#include "model/loading/memory_plan.h"
#include "runtime/opened_model.h"

namespace kbit {

class DoesNotFit : public Error {
 public:
  DoesNotFit(const Error& refusal, MemoryEstimate needs)
      : Error(refusal), estimate(std::move(needs)) {}

  MemoryEstimate estimate;
};

/// The mildest changes to `options` that make the model fit, if any do. `estimate` is that of the
/// unchanged options, which do not fit.
std::optional<Remedy> find_remedy(const OpenedModel& model, const LoadOptions& options,
                                  const MemoryEstimate& estimate);

/// Plans the memory, and shortens the context to fit unless `options` set it. If the model still
/// does not fit, throws DoesNotFit with a remedy as its cure.
MemoryPlan require_fit(const OpenedModel& model, const LoadPlan& plan, const LoadOptions& options);

}  // namespace kbit
