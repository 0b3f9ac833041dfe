// The labels of a classifier's rows, and the classes that they define.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/json.h"

namespace kbit::train {

/// Returns a label as text, in which 1, 1.0 and "1" are alike. Throws an Error that names `column`
/// if the label is a list or a fraction.
std::string read_class_label(const Json& value, const std::string& column);

class ClassLabels {
 public:
  /// `name` is what another column calls the label, or empty.
  void add(const std::string& label, const std::string& name);
  /// Numbers the classes, once all labels are added. `known` are those of an existing head, or
  /// empty. Throws an Error if a label is none of those, or if there are too few or too many.
  void number(const std::vector<std::string>& known);

  const std::vector<std::string>& names() const { return names_; }
  int index_of(const std::string& label) const;

 private:
  struct Label {
    std::string name;
    int index = 0;
  };

  void number_as(const std::vector<std::string>& known);

  std::map<std::string, Label> labels_;
  std::vector<std::string> names_;
};

}  // namespace kbit::train
