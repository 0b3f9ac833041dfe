// The encoders that run on the host, whatever the device: the search for scales, calibration, and
// the stochastic rounding that keeps a merged fine-tune. bitsandbytes' own is the back end's.
#pragma once

#include "base/thread_pool.h"
#include "model/loading/plan.h"
#include "quant/dither.h"

namespace kbit {

namespace cpu {
class ErrorFeedback;
}

/// About `weights` of the source's, in runs of a multiple of `row_unit` rows.
std::vector<quant::SampleRun> sample_of(WeightSource& source, std::int64_t row_unit,
                                        std::int64_t weights);
/// Chooses the source's dither from such a sample.
quant::Dither choose_dither(WeightSource& source, std::int64_t row_unit,
                            const quant::RoundTrip& round_trip);

/// It reads `source` twice, since the codes are chosen once nesting has rounded the scales. Returns
/// false, having done nothing, if bitsandbytes' encoder is the right one. `feedback` may be null.
bool quantize_on_host(const ModulePlan& module, WeightSource& source, ThreadPool& pool,
                      const cpu::ErrorFeedback* feedback, FourBitModule& result);
bool quantize_on_host(WeightSource& source, ThreadPool& pool, quant::Int8Matrix& result);

/// The base of whole blocks of merged weights, if that had this format and the update is small.
std::vector<float> snapped_to_grid(std::span<const float> weights, const Quantization& format);

/// Encodes `source`, which is `base` plus an update, under the scales of `base`. Returns false,
/// having done nothing, if the update is large enough to call for new scales.
bool quantize_with_scales_of(const FourBitModule& base, WeightSource& source, ThreadPool& pool,
                             FourBitModule& result);

}  // namespace kbit
