#include "model/formats/bitsandbytes.h"

#include <algorithm>
#include <array>
#include <cstring>

#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/strings.h"
#include "model/config.h"

namespace kbit {
namespace {

constexpr std::string_view kStateInfix = ".weight.quant_state.bitsandbytes__";
constexpr auto kGroup = static_cast<std::int64_t>(quant::NestedScales::kGroup);

std::string state_name(const std::string& module, Storage storage) {
  return fmt::format("{}{}{}", module, kStateInfix, name_of(storage));
}

Config read_state(const StoredTensor& tensor) {
  const std::string origin = fmt::format("tensor {} of {}", tensor.name, tensor.path.string());
  return {parse_json(as_chars(tensor.bytes), origin), origin};
}

StoredQuantized claim_four_bits(TensorClaims& claims, const std::string& name, Storage storage,
                                const ModuleSpec& module) {
  const Config state = read_state(claims.claim(state_name(name, storage)));
  if (state.get<std::string>("quant_type") != name_of(storage)) {
    throw state.bad_value("quant_type", name_of(storage));
  }
  const auto shape = state.list<int>("shape");
  if (!std::ranges::equal(shape, std::array{module.rows, module.cols})) {
    throw state.bad_value("shape",
                          fmt::format("[{}, {}] by config.json", module.rows, module.cols));
  }
  const std::optional<DType> dtype = dtype_named(state.get<std::string>("dtype").value_or(""));
  if (!dtype || !is_weight_type(*dtype))
    throw state.bad_value("dtype", "float32, bfloat16 or float16");

  // The codes may be labelled with any type, so only their size counts.
  StoredQuantized stored{.storage = storage,
                         .codes = claims.claim(name + ".weight"),
                         .block_size = state.size("blocksize"),
                         .dtype = *dtype,
                         .nested = claims.has(name + ".weight.nested_absmax")};
  if (!quant::is_block_size(stored.block_size)) {
    throw state.bad_value("blocksize", "a power of two from 32 to 4096");
  }
  const std::int64_t weights = module.rows * module.cols;
  if (std::ssize(stored.codes.bytes) != divide_up(weights, 2)) {
    claims.claim(name + ".weight", DType::uint8, {divide_up(weights, 2), 1});
  }
  // bitsandbytes dequantizes with its own code book, whatever this tensor holds.
  if (claims.has(name + ".weight.quant_map")) claims.claim(name + ".weight.quant_map");

  const std::int64_t blocks = divide_up(weights, stored.block_size);
  stored.scales = claims.claim(name + ".weight.absmax",
                               stored.nested ? DType::uint8 : DType::float32, {blocks});
  if (!stored.nested) return stored;
  if (state.size("nested_blocksize") != kGroup) throw state.bad_value("nested_blocksize", "256");
  const std::optional<float> offset = state.get<float>("nested_offset");
  if (!offset) throw state.bad_value("nested_offset", "a number");
  stored.offset = *offset;
  stored.group_scales =
      claims.claim(name + ".weight.nested_absmax", DType::float32, {divide_up(blocks, kGroup)});
  stored.nested_map = claims.claim(name + ".weight.nested_quant_map", DType::float32, {256});
  return stored;
}

/// Reads the layout of int8 codes: a number in one byte or, from some old releases, a name.
quant::Int8Order read_order(const StoredTensor& tensor) {
  constexpr std::array<std::string_view, 4> kNames{"row", "col32", "col_turing", "col_ampere"};
  const std::string_view text = as_chars(tensor.bytes);
  const size_t number = text.size() == 1 ? static_cast<unsigned char>(text[0])
                                         : std::ranges::find(kNames, text) - kNames.begin();
  if (number >= kNames.size()) {
    throw error("tensor {} in {} names no layout that bitsandbytes has had", tensor.name,
                tensor.path.string())
        .cure("quantize the original model again");
  }
  return static_cast<quant::Int8Order>(number);
}

StoredQuantized claim_int8(TensorClaims& claims, const std::string& name,
                           const ModuleSpec& module) {
  StoredQuantized stored{.storage = Storage::int8};
  if (claims.has(name + ".weight_format"))
    stored.order = read_order(claims.claim(name + ".weight_format"));
  stored.codes = claims.claim(name + ".weight", DType::int8,
                              quant::saved_shape(stored.order, module.rows, module.cols));
  stored.scales = claims.claim(name + ".SCB", DType::float32, {module.rows});
  return stored;
}

/// Copies a tensor, and releases its mapped pages.
void copy_out(const StoredTensor& tensor, void* target) {
  tensor.file->populate(tensor.bytes);
  std::memcpy(target, tensor.bytes.data(), tensor.bytes.size());
  tensor.file->release(tensor.bytes);
}

template <class Values>
void put(CheckpointWriter& writer, TensorHeader header, const Values& values) {
  writer.begin(std::move(header));
  writer.write(std::as_bytes(std::span(values)));
}

}  // namespace

bool has_quantized_modules(const TensorIndex& tensors) {
  return std::ranges::any_of(tensors, [](const auto& entry) {
    return entry.first.ends_with(".SCB") || entry.first.find(kStateInfix) != std::string::npos;
  });
}

std::optional<StoredQuantized> claim_quantized(TensorClaims& claims, const std::string& name,
                                               const ModuleSpec& module) {
  for (const Storage storage : {Storage::nf4, Storage::fp4}) {
    if (claims.has(state_name(name, storage)))
      return claim_four_bits(claims, name, storage, module);
  }
  if (claims.has(name + ".SCB")) return claim_int8(claims, name, module);
  return std::nullopt;
}

void read_quantized(const StoredQuantized& stored, const ModuleSpec& module,
                    FourBitModule& result) {
  quant::FourBitMatrix& matrix = result.matrix;
  matrix.storage = stored.storage;
  matrix.block_size = stored.block_size;
  matrix.reshape(module.rows, module.cols);
  copy_out(stored.codes, matrix.codes.data());
  result.nested.reset();
  if (!stored.nested) return copy_out(stored.scales, matrix.scales.data());

  quant::NestedScales& nested = result.nested.emplace();
  nested.codes.resize(matrix.scales.size());
  nested.group_scales.resize(stored.group_scales.shape[0]);
  nested.offset = stored.offset;
  copy_out(stored.scales, nested.codes.data());
  copy_out(stored.group_scales, nested.group_scales.data());
  copy_out(stored.nested_map, nested.map.data());
  quant::dequantize_scales(nested, matrix.scales);
}

void read_quantized(const StoredQuantized& stored, const ModuleSpec& module,
                    quant::Int8Matrix& result) {
  result.reshape(module.rows, module.cols);
  copy_out(stored.scales, result.scales.data());
  quant::read_codes(stored.order, reinterpret_cast<const std::int8_t*>(stored.codes.bytes.data()),
                    result);
  stored.codes.file->release(stored.codes.bytes);
}

void write_quantized(CheckpointWriter& writer, const std::string& name, const FourBitModule& module,
                     DType dtype, DType quant_storage) {
  const auto& [matrix, nested] = module;
  const auto element = static_cast<std::int64_t>(size_of(quant_storage));
  if (std::ssize(matrix.codes) % element != 0) {
    throw error("the {} bytes of {} are no whole number of {} values", matrix.codes.size(), name,
                name_of(quant_storage))
        .cure("set bnb_4bit_quant_storage to uint8");
  }
  const std::string weight = name + ".weight";
  const std::int64_t blocks = std::ssize(matrix.scales);
  put(writer, {weight, quant_storage, {std::ssize(matrix.codes) / element, 1}}, matrix.codes);
  put(writer, {weight + ".quant_map", DType::float32, {16}},
      quant::code_book(matrix.storage).values);

  std::string state = fmt::format(
      R"({{"quant_type": "{}", "blocksize": {}, "dtype": "{}", "shape": [{}, {}])",
      name_of(matrix.storage), matrix.block_size, name_of(dtype), matrix.rows, matrix.cols);
  if (nested) {
    put(writer, {weight + ".nested_absmax", DType::float32, {divide_up(blocks, kGroup)}},
        nested->group_scales);
    put(writer, {weight + ".nested_quant_map", DType::float32, {256}}, nested->map);
    put(writer, {weight + ".absmax", DType::uint8, {blocks}}, nested->codes);
    state +=
        fmt::format(R"(, "nested_blocksize": {}, "nested_dtype": "float32", "nested_offset": {})",
                    kGroup, Json(static_cast<double>(nested->offset)).dump());
  } else {
    put(writer, {weight + ".absmax", DType::float32, {blocks}}, matrix.scales);
  }
  state += "}";
  // Trailing spaces keep the tensors that follow aligned.
  state.resize(round_up(std::ssize(state), 16), ' ');
  put(writer, {state_name(name, matrix.storage), DType::uint8, {std::ssize(state)}}, state);
}

void write_quantized(CheckpointWriter& writer, const std::string& name,
                     const quant::Int8Matrix& matrix) {
  put(writer, {name + ".weight", DType::int8, {matrix.rows, matrix.cols}}, matrix.codes);
  put(writer, {name + ".SCB", DType::float32, {matrix.rows}}, matrix.scales);
  put(writer, {name + ".weight_format", DType::uint8, {}}, std::array<std::uint8_t, 1>{});
}

std::uint64_t quantized_bytes(const ModuleSpec& module, Storage storage, int block_size,
                              bool nested) {
  const std::int64_t weights = module.rows * module.cols;
  if (storage == Storage::int8) return weights + 4 * module.rows;
  const std::int64_t blocks = divide_up(weights, block_size);
  return divide_up(weights, 2) + (nested ? blocks + 4 * divide_up(blocks, kGroup) : 4 * blocks);
}

size_t module_header_bytes(const std::string& name) {
  // A module has at most six tensors and a bias, and the quantization state has the longest name.
  return 7 * CheckpointWriter::header_bytes_for(state_name(name, Storage::nf4));
}

}  // namespace kbit
