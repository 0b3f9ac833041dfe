#include "model/formats/tensor_claims.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/error.h"

namespace kbit {
namespace {
constexpr std::string_view kSameModel =
    "check that the config and the weights are of the same model";
}

const StoredTensor& TensorClaims::claim(const std::string& name) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    throw error("the checkpoint has no tensor {}, which the model needs", name)
        .cure("{}", kSameModel);
  }
  claimed_.insert(name);
  return found->second;
}

const StoredTensor& TensorClaims::claim(const std::string& name, DType dtype,
                                        const std::vector<std::int64_t>& shape) {
  const StoredTensor& tensor = claim(name);
  if (tensor.dtype != dtype || tensor.shape != shape) {
    throw error("tensor {} in {} is {} [{}], where the model needs {} [{}]", name,
                tensor.path.string(), name_of(tensor.dtype), fmt::join(tensor.shape, ", "),
                name_of(dtype), fmt::join(shape, ", "))
        .cure("{}", kSameModel);
  }
  return tensor;
}

const StoredTensor& TensorClaims::claim_weight(const std::string& name,
                                               const std::vector<std::int64_t>& shape) {
  const StoredTensor& tensor = claim(name);
  if (!is_weight_type(tensor.dtype)) {
    throw error("tensor {} in {} is {}, without the scales of a quantized format beside it", name,
                tensor.path.string(), name_of(tensor.dtype))
        .cure(
            "use a checkpoint in float32, bfloat16 or float16, or a whole quantized one with its "
            "quantization_config");
  }
  return claim(name, tensor.dtype, shape);
}

std::vector<std::string> TensorClaims::unclaimed() const {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors_) {
    if (!claimed_.contains(name)) names.push_back(name);
  }
  return names;
}

bool have_same_values(const StoredTensor& first, const StoredTensor& second) {
  if (first.shape != second.shape) return false;
  // PyTorch's own files hold a tied pair as two views of the same bytes.
  if (first.dtype == second.dtype && first.bytes.data() == second.bytes.data()) return true;
  constexpr size_t kBand = 1 << 20;
  const size_t count = first.bytes.size() / size_of(first.dtype);
  const auto band = [&](const StoredTensor& tensor, size_t at) {
    std::vector<float> values(std::min(kBand, count - at));
    const size_t size = size_of(tensor.dtype);
    const auto bytes = tensor.bytes.subspan(at * size, values.size() * size);
    convert(bytes.data(), tensor.dtype, values.data(), DType::float32, values.size());
    if (tensor.file) tensor.file->release(bytes);
    return values;
  };
  for (size_t at = 0; at < count; at += kBand) {
    if (band(first, at) != band(second, at)) return false;
  }
  return true;
}

}  // namespace kbit
