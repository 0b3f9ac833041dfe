#include "nn/conv_scan.h"

#include <gtest/gtest.h>

namespace kbit {
namespace {

TEST(ConvScanCost, CoversTheTemporariesOfAGpusBackwardPass) {
  for (const int key_heads : {1, 8}) {
    const ScanShape shape{.heads = 8, .key_heads = key_heads, .key_dim = 128, .value_dim = 64};
    const BlockCost cost = ConvScan::cost(shape, true);
    const std::int64_t allocated = 2 * shape.qkv_width() + 3 * shape.value_width() +
                                   3L * shape.heads * shape.key_dim + 2 * shape.key_width();
    const std::int64_t gaps = shape.qkv_width() + shape.value_width();
    EXPECT_GE(cost.backward_peak + cost.gpu_workspace, allocated + gaps) << key_heads;
  }
}

}  // namespace
}  // namespace kbit
