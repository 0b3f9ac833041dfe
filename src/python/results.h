// Converts results to the keyword arguments of the classes in python/kbit/results.py.
#pragma once

#include "kbit/checkpoint.h"
#include "kbit/merge.h"
#include "python/bindings.h"

namespace kbit::python {

nb::dict to_dict(const ModelInfo& result);
nb::dict to_dict(const Generation& result);
nb::dict to_dict(const Classification& result);
nb::dict to_dict(const Evaluation& result);
nb::dict to_dict(const RowEvaluation& result);
nb::dict to_dict(const LogEntry& result);
nb::dict to_dict(const TrainResult& result);
nb::dict to_dict(const TrainingPreview& result);
nb::dict to_dict(const QuantizeResult& result);
nb::dict to_dict(const MergeResult& result);
nb::dict to_dict(const ExportResult& result);

template <class Result>
nb::list to_list(const std::vector<Result>& results) {
  nb::list list;
  for (const Result& result : results) list.append(to_dict(result));
  return list;
}

}  // namespace kbit::python
