// GPTQ checkpoints, as AutoGPTQ, GPTQModel and AutoRound write them. layouts/qweight.h has the
// tensors and the formula. `qweight` is [⌈K·bits/32⌉, N], and an output's codes are a bit stream
// that runs down its column. A row of `qzeros` is a bit stream too, and in version 1 it holds each
// zero point less one.
#pragma once

#include <memory>

#include "model/formats/layouts/qweight.h"

namespace kbit {

extern const QweightLayout kGptqV1Layout;
extern const QweightLayout kGptqV2Layout;

std::shared_ptr<const CheckpointFormat> read_gptq_format(const Config& config);

}  // namespace kbit
