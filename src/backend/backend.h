// A back end is a device and the operations that run on it, one group to a header in ops/.
//
// Only the operations that touch a private layout (packed weights, the KV cache) are pure virtual.
// Each of the others has a fallback, made of simpler operations or run on the host through
// Device::on_host. So it is correct on every device, and a back end overrides it only for speed.
// The host fallbacks are also the reference that the conformance suite compares fast kernels with.
#pragma once

#include "backend/ops/attention.h"
#include "backend/ops/gate.h"
#include "backend/ops/lm_head.h"
#include "backend/ops/lora.h"
#include "backend/ops/moe.h"
#include "backend/ops/optimizer.h"
#include "backend/ops/recurrent.h"
#include "backend/ops/weights.h"

namespace kbit {

/// Activations are float32, and ids are int32. A `..._backward` operation takes the gradient `dy`
/// of a result and gives that of the input. On a CPU every operation is batch-invariant: no row of
/// a result depends on the other rows, to the last bit.
class Backend : public WeightOps,
                public AttentionOps,
                public RecurrentOps,
                public GateOps,
                public MoeOps,
                public LoraOps,
                public LmHeadOps,
                public OptimizerOps {};

}  // namespace kbit
