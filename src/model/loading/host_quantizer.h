// The quantization methods that run on the host, whatever the device: scale search, calibration
// (GPTQ), the stochastic rounding that preserves a merged update, and all of W4A16 and FP8. The
// back end implements bitsandbytes' round-to-nearest.
#pragma once

#include <memory>

#include "base/thread_pool.h"
#include "model/loading/plan.h"
#include "quant/dither.h"

namespace kbit {

namespace cpu {
class Gptq;
}

using SharedQuantized = std::shared_ptr<const quant::QuantizedSource>;

/// Samples about `weights` weights of the source, in runs of a multiple of `row_unit` rows.
std::vector<quant::SampleRun> sample_of(WeightSource& source, std::int64_t row_unit,
                                        std::int64_t weights);
/// Chooses the source's dither from such a sample.
quant::Dither choose_dither(WeightSource& source, std::int64_t row_unit,
                            const quant::RoundTrip& round_trip);

/// Quantizes `source`, reading it twice, since the codes are chosen after double quantization has
/// rounded the scales. Returns false, having done nothing, if round-to-nearest is the right method.
/// `feedback` may be null.
bool quantize_on_host(const ModulePlan& module, WeightSource& source, ThreadPool& pool,
                      const cpu::Gptq* feedback, FourBitModule& result);
bool quantize_on_host(WeightSource& source, ThreadPool& pool, quant::Int8Matrix& result);

/// Quantizes `source` to W4A16 or FP8. The scales are rounded to the module's dtype, in which they
/// are saved, before the codes are chosen. `feedback` may be null.
SharedQuantized quantize_symmetric(const ModulePlan& module, WeightSource& source, ThreadPool& pool,
                                   const cpu::Gptq* feedback);

/// Recovers the base from whole blocks of merged weights, if the base had this format and the
/// update is small.
std::vector<float> snapped_to_grid(std::span<const float> weights, const Quantization& format);

/// Quantizes `source`, which is `base` plus an update, with the scales of `base`. Returns false,
/// having done nothing, if the update is large enough to need new scales.
bool quantize_with_scales_of(const FourBitModule& base, WeightSource& source, ThreadPool& pool,
                             FourBitModule& result);
/// The same for W4A16 and FP8, where `base` has the module's scheme. Returns null for false.
SharedQuantized quantize_with_scales_of(const quant::QuantizedSource& base,
                                        const ModulePlan& module, WeightSource& source,
                                        ThreadPool& pool);

}  // namespace kbit
