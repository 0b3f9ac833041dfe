#pragma once

#include "runtime/opened_model.h"

namespace kbit {

/// The plan of the quantized checkpoint that `quantize` or `merge --requantize` writes. A base that
/// is already quantized keeps its codes, unless kbit cannot write its format or `--quant` asks for
/// another. It is then dequantized first. One of bitsandbytes' formats never becomes another.
LoadPlan plan_to_save(const OpenedModel& opened);

/// Warns if the plan quantizes weights that have been quantized before.
void warn_of_second_quantization(const OpenedModel& opened, const LoadPlan& plan);

}  // namespace kbit
