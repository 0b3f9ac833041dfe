#include "base/classification_json.h"

#include <nlohmann/json.hpp>

namespace kbit {

Json describe_as_json(const Classification& result, const ModelInfo& model) {
  Json json = Json::object();
  if (!result.probabilities.empty()) {
    json["label"] = result.label;
    for (size_t i = 0; i < model.labels.size(); ++i)
      json["probabilities"][model.labels[i]] = result.probabilities[i];
  }
  if (result.logits.size() == 1) json["score"] = result.logits[0];
  json["logits"] = result.logits;
  return json;
}

}  // namespace kbit
