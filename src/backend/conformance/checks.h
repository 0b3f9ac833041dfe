// What the parts of the conformance suite share.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backend/conformance.h"
#include "backend/reference/reference_backend.h"
#include "base/random.h"

namespace kbit::conformance {

using Floats = std::vector<float>;

Floats bells(Random& random, std::int64_t count, float spread = 1);
Tensor random_tensor(Backend& backend, Random& random, std::int64_t rows, std::int64_t cols,
                     float spread = 1);
std::vector<std::byte> as_elements(const Floats& values, DType dtype);
std::shared_ptr<const Matrix> make_matrix(Backend& backend, const MatrixFormat& format,
                                          const Floats& values);

class Checks {
 public:
  Checks(Backend& backend, Effort effort, ConformanceReport& report)
      : thorough(effort != Effort::quick), backend_(backend), report_(report) {}

 protected:
  /// Runs `kernel` on both sides with the same numbers, and records the largest difference, as a
  /// share of the expected value or of their root mean square if that is more.
  void compare(const std::string& name, double limit,
               const std::function<Floats(Backend&, Random&)>& kernel);

  bool has_int8_cache() const { return !backend_.info().has_own_memory; }

  const bool thorough;

 private:
  Backend& backend_;
  ConformanceReport& report_;
  ReferenceBackend reference_;
  std::uint64_t seed_ = 0;
};

void check_products(Backend& backend, Effort effort, ConformanceReport& report);
void check_layers(Backend& backend, Effort effort, ConformanceReport& report);
void check_training(Backend& backend, Effort effort, ConformanceReport& report);
void check_adapters(Backend& backend, Effort effort, ConformanceReport& report);
void check_optimizers(Backend& backend, ConformanceReport& report);

}  // namespace kbit::conformance
