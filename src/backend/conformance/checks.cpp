#include "backend/conformance/checks.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string_view>

namespace kbit {

ConformanceReport check_conformance(Backend& backend, Effort effort) {
  ConformanceReport report;
  conformance::Checks checks(backend, effort, report);
  conformance::check_matmuls(checks);
  conformance::check_mixed_schemes(checks);
  conformance::check_layers(checks);
  conformance::check_recurrent(checks);
  conformance::check_training(checks);
  conformance::check_lora(checks);
  conformance::check_experts(checks);
  conformance::check_optimizers(backend, report);
  return report;
}

namespace conformance {

Floats random_normal(Random& random, std::int64_t count, float spread) {
  Floats values(count);
  for (float& value : values) value = random.normal() * spread;
  return values;
}

Tensor random_tensor(Backend& backend, Random& random, std::int64_t rows, std::int64_t cols,
                     float spread) {
  return backend.upload(random_normal(random, rows * cols, spread), rows);
}

Floats joined(const std::vector<Tensor>& parts) {
  Floats all;
  for (const Tensor& part : parts) {
    const Floats values = part.backend().download<float>(part);
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

std::vector<std::byte> as_elements(const Floats& values, DType dtype) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  convert(values.data(), DType::float32, bytes.data(), dtype, values.size());
  return bytes;
}

double Checks::limit_here(const Limit& limit) const {
  const DeviceInfo info = backend_.info();
  if (!backend_.capabilities().host_memory) return limit.gpu;
  const std::string_view isa = std::string_view(info.isa).substr(0, info.isa.find("-twin"));
  return isa == "avx2" || isa == "avx512" ? limit.cpu_int16_sums : limit.cpu_int32_sums;
}

KernelCheck& Checks::entry(const std::string& name, double limit) {
  const auto found = std::ranges::find(report_.checks, name, &KernelCheck::kernel);
  if (found != report_.checks.end()) return *found;
  return report_.checks.emplace_back(KernelCheck{backend_.info().isa, name, true, 0, limit});
}

void Checks::compare(const std::string& name, const Limit& limits,
                     const std::function<Floats(Backend&, Random&)>& kernel) {
  Totals& totals = totals_[name];
  Random ours(++totals.cases);
  Random theirs(totals.cases);
  const Floats actual = kernel(backend_, ours);
  const Floats expected = kernel(reference_, theirs);
  // Processors differ in how their bfloat16 instructions round a sum.
  const bool is_defined = !name.ends_with("in bfloat16");
  double squares = 0;
  for (const double value : expected) squares += value * value;
  const double rms = std::sqrt(squares / static_cast<double>(expected.size()));
  double worst = actual.size() == expected.size() ? 0 : HUGE_VAL;
  for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    if (is_defined)
      report_.digest = mix_bits(report_.digest + std::bit_cast<std::uint32_t>(actual[i]));
    if (actual[i] == expected[i]) continue;
    const double difference = static_cast<double>(actual[i]) - expected[i];
    const double relative = std::fabs(difference) / std::max<double>(rms, std::fabs(expected[i]));
    worst = std::isnan(relative) ? HUGE_VAL : std::max(worst, relative);
    totals.covariance += difference * expected[i] / (rms * rms);
  }
  totals.values += std::ssize(expected);

  const double limit = limit_here(limits);
  KernelCheck& check = entry(name, limit);
  check.error = std::max(check.error, worst);
  check.ok = check.ok && worst <= limit;
  // A tighter limit on each value already bounds the bias.
  if (limit <= kBiasLimit || !limits.has_random_errors) return;
  KernelCheck& bias = entry(name + ": bias", kBiasLimit);
  const double excess = std::fabs(totals.covariance / static_cast<double>(totals.values));
  bias.error = std::isnan(excess) ? HUGE_VAL : excess;
  bias.ok = bias.error <= kBiasLimit;
}

}  // namespace conformance
}  // namespace kbit
