#include "backend/reference/reference_backend.h"

#include "base/error.h"

namespace kbit {

double ReferenceBackend::measure_bandwidth() {
  throw error("the reference device is for checking results, not for timing")
      .cure("use --device cpu");
}

}  // namespace kbit
