// The list of kernels, to which each .cu file adds its own.
#pragma once

#include <vector>

namespace kbit::cuda {

struct Kernel {
  /// The mangled name of its argument type.
  const char* name;
  int variant;
  const void* address;
  int threads;
  int shared_bytes;
  /// Whether it may start while the kernel before it runs.
  bool may_overlap = true;
};

using KernelTable = std::vector<Kernel>;

void add_attention_kernels(KernelTable& table);
void add_attention_backward_kernels(KernelTable& table);
void add_causal_conv_kernels(KernelTable& table);
void add_elementwise_kernels(KernelTable& table);
void add_float32_attention_kernels(KernelTable& table);
void add_lora_shrink_kernels(KernelTable& table);
void add_moe_kernels(KernelTable& table);
void add_sampling_loss_kernels(KernelTable& table);
void add_norm_rope_kernels(KernelTable& table);
void add_offload_kernels(KernelTable& table);
void add_optimizer_kernels(KernelTable& table);
void add_gemv_kernels(KernelTable& table);
void add_gate_kernels(KernelTable& table);
void add_scan_kernels(KernelTable& table);
void add_weight_kernels(KernelTable& table);

}  // namespace kbit::cuda
