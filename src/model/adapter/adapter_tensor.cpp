#include "model/adapter/adapter_tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include <fmt/format.h>

#include "base/random.h"
#include "formats/pytorch/state_dict.h"

namespace kbit {
namespace {

std::string_view suffix_of(AdapterTensor::Kind kind, bool is_table) {
  using enum AdapterTensor::Kind;
  switch (kind) {
    case a:
      return is_table ? "lora_embedding_A" : "lora_A.weight";
    case b:
      return is_table ? "lora_embedding_B" : "lora_B.weight";
    case b_bias:
      return "lora_B.bias";
    case magnitude:
      return "lora_magnitude_vector";
    case weight:
      return "weight";
    case token_rows:
      return "token_adapter.trainable_tokens_delta";
    default:
      return "bias";
  }
}

/// Reads `values.size()` elements starting at `first`, and releases their mapped pages.
void read_floats(const StoredTensor& tensor, size_t first, std::span<float> values) {
  const size_t element = size_of(tensor.dtype);
  const auto bytes = tensor.bytes.subspan(first * element, values.size() * element);
  if (tensor.dtype == DType::float64) {
    for (size_t i = 0; i < values.size(); ++i) {
      double value = 0;
      std::memcpy(&value, &bytes[i * element], element);
      values[i] = static_cast<float>(value);
    }
  } else {
    convert(bytes.data(), tensor.dtype, values.data(), DType::float32, values.size());
  }
  tensor.file->release(bytes);
}

/// The file holds the transpose of the values, seen as a matrix of this many rows. A stack's B has
/// the expert as its last index there, and as its first here.
std::int64_t rows_to_transpose(const AdapterTensor& tensor) {
  using enum AdapterTensor::Kind;
  if (tensor.kind == b && tensor.site.experts > 0) return tensor.site.experts;
  return tensor.kind == weight && tensor.site.transposed ? tensor.rows : 1;
}

}  // namespace

std::vector<float> transposed_values(const std::vector<float>& values, size_t rows) {
  const size_t cols = values.size() / rows;
  std::vector<float> result(values.size());
  for (size_t row = 0; row < rows; ++row) {
    for (size_t col = 0; col < cols; ++col) result[col * rows + row] = values[row * cols + col];
  }
  return result;
}

AdapterTensor::AdapterTensor(Site owner, Kind what, int lora_rank, std::string_view wrapper)
    : site(std::move(owner)), kind(what), rank(lora_rank) {
  const ModuleSpec& spec = site.spec;
  const bool is_table = spec.kind == ModuleKind::embedding;
  name = fmt::format("{}{}.{}{}{}", kPeftPrefix, site.path, wrapper, wrapper.empty() ? "" : ".",
                     suffix_of(kind, is_table));
  const std::int64_t copies = std::max(1, site.experts);
  const std::int64_t inputs = is_table ? spec.rows : spec.cols;
  const std::int64_t outputs = spec.kind == ModuleKind::linear ? spec.rows : spec.cols;
  if (kind == Kind::a) {
    rows = copies * rank;
    cols = inputs;
  } else if (kind == Kind::b) {
    rows = copies * outputs;
    cols = rank;
  } else if (kind == Kind::weight) {
    rows = spec.rows;
    cols = spec.cols;
  } else {
    cols = outputs;
  }
}

AdapterTensor::AdapterTensor(Site owner, std::vector<TokenId> ids)
    : AdapterTensor(std::move(owner), Kind::token_rows) {
  tokens = std::move(ids);
  rows = std::ssize(tokens);
  cols = site.spec.cols;
}

std::vector<std::int64_t> AdapterTensor::stored_shape() const {
  if (kind == Kind::a || kind == Kind::token_rows) return {rows, cols};
  if (kind == Kind::b) return {rows / rows_to_transpose(*this), cols * rows_to_transpose(*this)};
  if (kind != Kind::weight || site.spec.kind == ModuleKind::norm) return {cols};
  return site.transposed ? std::vector{cols, rows} : std::vector{rows, cols};
}

void AdapterTensor::check(const StoredTensor& tensor) const {
  if (!is_weight_type(tensor.dtype) && tensor.dtype != DType::float64) {
    throw error("tensor {} in {} is {}", tensor.name, tensor.path.string(), name_of(tensor.dtype))
        .cure("save the adapter in float32, bfloat16 or float16");
  }
  const std::vector<std::int64_t> shape = stored_shape();
  if (tensor.shape == shape) return;
  const CurableError mismatch = error(
      "tensor {} in {} is [{}], where the model and the adapter's config need [{}]", tensor.name,
      tensor.path.string(), fmt::join(tensor.shape, ", "), fmt::join(shape, ", "));
  const ModuleName module = site.path == kScoreHeadPath ? ModuleName::none : site.spec.id.name;
  const bool spans_vocabulary =
      (module == ModuleName::embedding && kind == Kind::a) ||
      (module == ModuleName::head && kind == Kind::b) ||
      ((module == ModuleName::embedding || module == ModuleName::head) && !is_lora());
  const size_t other_axis = kind == Kind::a ? 0 : 1;
  if (spans_vocabulary && tensor.shape.size() == 2 &&
      tensor.shape[other_axis] == shape[other_axis]) {
    throw mismatch.cure(
        "an adapter that resizes the vocabulary needs a base of its own, so give it as MODEL; it "
        "must hold the resized embedding and head");
  }
  throw mismatch.cure("check that the adapter was made for this model");
}

std::vector<float> AdapterTensor::from_stored(const StoredTensor& tensor) const {
  return from_stored(tensor, {0, std::ssize(tensor.bytes) /
                                     static_cast<std::int64_t>(size_of(tensor.dtype)) / cols});
}

std::vector<Range> AdapterTensor::bands() const {
  const bool is_cut = kind == Kind::weight && rows_to_transpose(*this) == 1;
  const std::int64_t step = is_cut ? std::max<std::int64_t>(1, (1 << 19) / cols) : rows;
  std::vector<Range> all;
  for (std::int64_t first = 0; first < rows; first += step)
    all.push_back({first, std::min(step, rows - first)});
  return all;
}

std::vector<float> AdapterTensor::from_stored(const StoredTensor& tensor, Range band) const {
  std::vector<float> values(band.count * cols);
  read_floats(tensor, band.first * cols, values);
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    throw error("tensor {} in {} has values that are infinite or NaN", tensor.name,
                tensor.path.string())
        .cure("use an earlier checkpoint of the adapter");
  }
  const std::int64_t count = rows_to_transpose(*this);
  if (count == 1) return values;
  return transposed_values(values, size() / count);
}

std::vector<float> AdapterTensor::to_stored(std::vector<float> values) const {
  const std::int64_t count = rows_to_transpose(*this);
  if (count == 1) return values;
  return transposed_values(values, count);
}

std::uint64_t AdapterTensor::digest() const {
  std::vector<float> values(std::min<std::int64_t>(size(), 256));
  read_floats(*stored, (size() - values.size()) / 2, values);
  std::uint64_t hash = 0;
  for (const float value : values) hash = mix_bits(hash + to_bfloat16(value).bits);
  return hash;
}

TensorIndex read_adapter_tensors(const Repository& adapter) {
  constexpr const char* kOldFile = "adapter_model.bin";
  const bool is_old = !adapter.has(kAdapterWeightsFile) && adapter.has(kOldFile);
  TensorIndex tensors;
  for (const StoredTensor& tensor : is_old
                                        ? pytorch::read_state_dict(adapter.require(kOldFile))
                                        : read_safetensors(adapter.require(kAdapterWeightsFile))) {
    tensors[tensor.name] = tensor;
  }
  return tensors;
}

}  // namespace kbit
