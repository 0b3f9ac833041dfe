#pragma once

#include <functional>
#include <map>
#include <string>

#include <nlohmann/json.hpp>

namespace kbit::train {

/// Validates values against a JSON Schema of draft 6 to 2020-12. Constrained decoding's grammar
/// cannot serve here, since it accepts only some of the valid texts. As in the specification,
/// `format` and unknown keywords are annotations.
class SchemaValidator {
 public:
  /// Throws an Error that names any keyword that is malformed or not implemented.
  explicit SchemaValidator(nlohmann::json schema);
  SchemaValidator(const SchemaValidator&) = delete;
  SchemaValidator& operator=(const SchemaValidator&) = delete;

  bool accepts(const nlohmann::json& value) const { return root_(value); }

 private:
  using Value = nlohmann::json;
  using Check = std::function<bool(const Value&)>;

  Check compile(const Value& schema);
  Check compile_reference(const std::string& reference);
  // Each of these returns an empty function unless `keyword` is an assertion of its kind.
  Check compile_applicator(const std::string& keyword, const Value& schema);
  Check compile_for_arrays(const std::string& keyword, const Value& schema);
  Check compile_for_objects(const std::string& keyword, const Value& schema);
  Check compile_properties(const Value& schema);

  Value schema_;
  std::map<std::string, Check> references_;
  /// The references that are being followed, to detect a schema that is defined by itself.
  mutable int depth_ = 0;
  Check root_;
};

}  // namespace kbit::train
