// Test data, error limits and the comparison that all parts of the conformance suite use.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "backend/conformance.h"
#include "backend/reference/reference_backend.h"
#include "base/random.h"

namespace kbit::conformance {

using Floats = std::vector<float>;

Floats random_normal(Random& random, std::int64_t count, float spread = 1);
Tensor random_tensor(Backend& backend, Random& random, std::int64_t rows, std::int64_t cols,
                     float spread = 1);
/// Downloads float32 tensors, one after the other.
Floats joined(const std::vector<Tensor>& parts);
std::vector<std::byte> as_elements(const Floats& values, DType dtype);
/// Quantizes and packs `values`. For NF4 and FP4, the group size is taken as the block size.
std::shared_ptr<const Matrix> make_matrix(Backend& backend, MatrixFormat format,
                                          const Floats& values);

inline constexpr QuantScheme kNf4{Codes::nf4, 4, 64};
inline constexpr QuantScheme kLlmInt8{Codes::llm_int8, 8};

struct NamedScheme {
  std::string name;
  QuantScheme scheme;
};
/// The schemes of other checkpoints than those of bitsandbytes. The most common come first.
std::vector<NamedScheme> checkpoint_schemes();
QuantScheme checkpoint_scheme(std::string_view name);
/// How many of those the quick checks take.
inline constexpr size_t kCommonSchemes = 4;

/// The largest relative error that a kernel may have, for each kind of arithmetic. Each figure is
/// the worst that was measured on the suite's data, plus a margin. The GPU's were measured in
/// emulation, so they have a wider one: cuBLAS may sum in any order, tensor cores truncate their
/// sums, and the hardware's exp is approximate.
struct Limit {
  Limit(double all) : Limit(all, all) {}
  Limit(double cpu, double any_gpu) : Limit(cpu, cpu, any_gpu) {}
  Limit(double int16_sums, double int32_sums, double any_gpu)
      : cpu_int16_sums(int16_sums), cpu_int32_sums(int32_sums), gpu(any_gpu) {}

  /// AVX2, and AVX-512 without VNNI, which round weights and activations more coarsely.
  double cpu_int16_sums;
  /// VNNI, AMX and NEON.
  double cpu_int32_sums;
  double gpu;
  /// False if the data makes all rounding errors agree, so that they would count as bias.
  bool has_random_errors = true;
};

/// For results that differ from the reference's only by float32 rounding.
inline const Limit kFloat32Limit{4e-6, 2e-5};

/// How far the regression slope of a kernel's results on the reference's may be from 1. Rounding
/// errors average out of the slope, and an error of scale does not.
inline constexpr double kBiasLimit = 0.005;

class Checks {
 public:
  Checks(Backend& backend, Effort effort, ConformanceReport& report)
      : thorough(effort != Effort::quick), backend_(backend), report_(report) {}

  /// Runs `kernel` on the back end and on the reference with the same random numbers. Records the
  /// largest |actual - expected| / max(|expected|, RMS of expected), and the bias over all cases of
  /// that name. Seeds count those cases, so a new check changes no other check's data.
  void compare(const std::string& name, const Limit& limits,
               const std::function<Floats(Backend&, Random&)>& kernel);

  bool has_int8_cache() const { return backend_.capabilities().int8_kv_cache; }

  const bool thorough;

 private:
  struct Totals {
    std::uint64_t cases = 0;
    std::int64_t values = 0;
    /// Σ (actual - expected) · expected, with each case scaled to an RMS of 1.
    double covariance = 0;
  };

  double limit_here(const Limit& limit) const;
  KernelCheck& entry(const std::string& name, double limit);

  Backend& backend_;
  ConformanceReport& report_;
  ReferenceBackend reference_;
  std::map<std::string, Totals> totals_;
};

/// Which of AttentionParams' tensors a check fills with random values.
struct PerHead {
  bool slopes = false;
  bool sinks = false;

  AttentionParams added_to(AttentionParams params, Backend& backend, Random& random,
                           int heads) const {
    if (slopes) params.slopes = backend.upload(random_normal(random, heads, 0.1F));
    if (sinks) params.sinks = backend.upload(random_normal(random, heads, 4));
    return params;
  }
};

void check_matmuls(Checks& checks);
void check_mixed_schemes(Checks& checks);
void check_layers(Checks& checks);
void check_recurrent(Checks& checks);
void check_training(Checks& checks);
void check_lora(Checks& checks);
void check_experts(Checks& checks);
void check_optimizers(Backend& backend, ConformanceReport& report);

}  // namespace kbit::conformance
