// Loads a teacher on every rank. It is not sharded, so its passes need no collectives.
#pragma once

#include <memory>

#include "dist/message.h"
#include "nn/decoder.h"
#include "runtime/opened_teacher.h"

namespace kbit::ranks {

/// Returns this rank's teacher. If `student` drives workers, they load theirs meanwhile.
std::shared_ptr<train::Teacher> load_teacher(const train::OpenedTeacher& teacher, Decoder& student,
                                             Backend& backend);

/// A worker's side of Command::load_teacher. Throws unless it finds the driver's teacher.
std::shared_ptr<train::Teacher> load_drivers_teacher(Message& command, Backend& backend);

}  // namespace kbit::ranks
