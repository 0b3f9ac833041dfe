#include "runtime/ranks/teachers.h"

#include <string>

#include "base/error.h"
#include "runtime/ranks/driver.h"

namespace kbit::ranks {

std::shared_ptr<train::Teacher> load_teacher(const train::OpenedTeacher& teacher, Decoder& student,
                                             Backend& backend) {
  const auto* driver = dynamic_cast<DriverDecoder*>(&student);
  if (driver == nullptr) return teacher.load(backend);
  Transport& transport = driver->transport();
  const train::TeacherSource source = teacher.pinned_source();
  // Unlike a forward pass, loading may take minutes, so interrupts are not deferred.
  try {
    transport.send(Message().put(Command::load_teacher, source.model, source.revision, source.quant,
                                 source.compute_dtype, source.load_format, teacher.digest()),
                   1, transport.size());
    std::shared_ptr<train::Teacher> own = teacher.load(backend);
    for (int rank = 1; rank < transport.size(); ++rank) transport.receive(rank);
    return own;
  } catch (...) {
    transport.abandon();
    throw;
  }
}

std::shared_ptr<train::Teacher> load_drivers_teacher(Message& command, Backend& backend) {
  const auto next = [&] { return command.take<std::string>(); };
  train::OpenedTeacher teacher({next(), next(), next(), next(), next()});
  teacher.read_headers();
  if (teacher.digest() != next()) {
    throw error("the teacher at {} is another than rank 0's", teacher.model().name)
        .cure("give every host the same files under that name");
  }
  return teacher.load(backend);
}

}  // namespace kbit::ranks
