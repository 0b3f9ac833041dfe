// Opens, checks, plans and loads the model of --teacher-model-name-or-path.
#pragma once

#include <memory>
#include <string>

#include "runtime/opened_model.h"
#include "runtime/teacher.h"

namespace kbit::train {

/// All that a rank needs to open the teacher.
struct TeacherSource {
  std::string model;
  // The rest are as in LoadOptions, except that an empty `quant` quantizes nothing.
  std::string revision;
  std::string quant;
  std::string compute_dtype;
  std::string load_format;
};

/// A teacher whose weights are not loaded yet.
class OpenedTeacher {
 public:
  explicit OpenedTeacher(TeacherSource source);

  /// The source, with a hub model's commit as its revision.
  TeacherSource pinned_source() const;
  const OpenedModel& model() const { return opened_; }
  void set_placement(const Placement& placement) { opened_.placement = placement; }
  /// Throws unless the teacher's token ids mean what the student's do.
  void check_vocabulary(const OpenedModel& student) const;
  /// Fetches the weight files and reads their headers. `digest` and `load` must follow it.
  void read_headers();

  /// Identifies the weights, their quantization and the adapter, wherever their files are.
  std::string digest() const;
  std::shared_ptr<Teacher> load(Backend& backend) const;

 private:
  TeacherSource source_;
  OpenedModel opened_;
};

}  // namespace kbit::train
