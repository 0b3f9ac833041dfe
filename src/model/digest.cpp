#include "model/digest.h"

#include <algorithm>

#include "base/random.h"

namespace kbit {

std::uint64_t mixed_with(std::uint64_t digest, std::span<const std::byte> bytes) {
  for (const std::byte byte : bytes) digest = mix_bits(digest ^ static_cast<std::uint64_t>(byte));
  return digest;
}

std::uint64_t model_digest(const LoadPlan& plan) {
  constexpr size_t kSample = 1024;
  std::uint64_t digest = 0;
  const auto add = [&](auto value) {
    digest = mix_bits(digest ^ static_cast<std::uint64_t>(value));
  };
  const auto add_sample = [&](const StoredTensor& tensor) {
    digest = mixed_with(digest, tensor.bytes.first(std::min(kSample, tensor.bytes.size())));
    if (tensor.file) tensor.file->release(tensor.bytes);
  };
  for (const ModulePlan& module : plan.modules) {
    add(module.storage);
    add(module.block_size);
    add(module.format.outlier_threshold * 1024);
    add(module.nested);
    add(module.dtype);
    if (module.method != QuantMethod::plain) add(module.method);
    if (module.has_merged_update && is_quantized(module.storage)) add(true);
    if (module.quantized && !is_bitsandbytes(module.storage)) {
      // Formats that differ only in their scales or their zero points have the same codes.
      digest = mixed_with(digest, std::as_bytes(std::span(module.quantized->type().name)));
      for (const StoredTensor& tensor : module.quantized->tensors()) add_sample(tensor);
    } else if (const StoredTensor* tensor = module.stored_tensor()) {
      add_sample(*tensor);
    }
  }
  return digest;
}

}  // namespace kbit
