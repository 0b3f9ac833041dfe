#include "model/formats/bitsandbytes.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/strings.h"
#include "model/config.h"
#include "model/loading/plan.h"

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

/// Copies a tensor, and releases its mapped pages.
void copy_out(const StoredTensor& tensor, void* target) {
  tensor.file->populate(tensor.bytes);
  std::memcpy(target, tensor.bytes.data(), tensor.bytes.size());
  tensor.file->release(tensor.bytes);
}

float float32_at(const StoredTensor& tensor, std::int64_t index) {
  float value = 0;
  std::memcpy(&value, &tensor.bytes[index * sizeof(float)], sizeof(float));
  return value;
}

StoredType bitsandbytes_type(Storage storage, int block_size, bool nested, std::int64_t cols) {
  QuantScheme scheme = scheme_of(storage, block_size, cols);
  // As a source of weights, LLM.int8 is plain int8 with a scale for each row.
  if (storage == Storage::int8) scheme.codes = Codes::integer;
  return {std::string(name_of(storage)), scheme, storage, block_size, nested};
}

/// NF4 or FP4, in the layout of quant::FourBitMatrix.
class StoredFourBits final : public StoredMatrix {
 public:
  /// `tensors` are the codes and the scales, and with double quantization also the scales of their
  /// groups and their code book.
  StoredFourBits(StoredType type, const ModuleSpec& module, std::vector<StoredTensor> tensors,
                 float offset)
      : StoredMatrix(std::move(type), module.rows, module.cols, std::move(tensors)),
        offset_(offset) {}

  void fill(Range rows, quant::QuantizedRows& out, std::int64_t at) const override {
    const int group_size = scheme().group_size;
    for (std::int64_t row = 0; row < rows.count; ++row) {
      const quant::QuantizedRow own = out[at + row];
      const std::int64_t first = (rows.first + row) * cols();
      for (std::int64_t i = first; i < first + cols(); ++i)
        own.codes[i - first] =
            std::to_integer<int>(codes().bytes[i / 2]) >> (i % 2 == 0 ? 4 : 0) & 15;
      for (std::int64_t col = 0; col < cols(); col += group_size)
        own.scales[col / group_size] = scale_of((first + col) / type().block_size);
    }
  }

  void read_whole(FourBitModule& result) const {
    quant::FourBitMatrix& matrix = result.matrix;
    matrix.storage = type().storage;
    matrix.block_size = type().block_size;
    matrix.reshape(rows(), cols());
    copy_out(codes(), matrix.codes.data());
    result.nested.reset();
    if (!type().nested) return copy_out(scales(), matrix.scales.data());

    quant::NestedScales& nested = result.nested.emplace();
    nested.codes.resize(matrix.scales.size());
    nested.group_scales.resize(group_scales().shape[0]);
    nested.offset = offset_;
    copy_out(scales(), nested.codes.data());
    copy_out(group_scales(), nested.group_scales.data());
    copy_out(nested_map(), nested.map.data());
    quant::dequantize_scales(nested, matrix.scales);
  }

 private:
  const StoredTensor& scales() const { return tensors()[1]; }
  const StoredTensor& group_scales() const { return tensors()[2]; }
  const StoredTensor& nested_map() const { return tensors()[3]; }

  float scale_of(std::int64_t block) const {
    if (!type().nested) return float32_at(scales(), block);
    const int code = std::to_integer<int>(scales().bytes[block]);
    return float32_at(nested_map(), code) * float32_at(group_scales(), block / kGroup) + offset_;
  }

  float offset_;
};

/// LLM.int8, in the layout of quant::Int8Matrix or in one of the tiled ones.
class StoredInt8 final : public StoredMatrix {
 public:
  /// `tensors` are the codes and the scales.
  StoredInt8(StoredType type, const ModuleSpec& module, std::vector<StoredTensor> tensors,
             quant::Int8Order layout)
      : StoredMatrix(std::move(type), module.rows, module.cols, std::move(tensors)),
        layout_(layout) {}

  void fill(Range rows, quant::QuantizedRows& out, std::int64_t at) const override {
    for (std::int64_t row = rows.first; row < rows.end(); ++row) {
      const quant::QuantizedRow own = out[at + row - rows.first];
      quant::read_row_codes(layout_, saved_codes(), this->rows(), row,
                            std::span(reinterpret_cast<std::int8_t*>(own.codes), cols()));
      for (std::int64_t col = 0; col < cols(); ++col) own.codes[col] ^= 0x80;
      *own.scales = float32_at(tensors()[1], row) * (1.0F / 127);
    }
  }

  void read_whole(quant::Int8Matrix& result) const {
    result.reshape(rows(), cols());
    copy_out(tensors()[1], result.scales.data());
    quant::read_codes(layout_, saved_codes(), result);
    codes().file->release(codes().bytes);
  }

 private:
  const std::int8_t* saved_codes() const {
    return reinterpret_cast<const std::int8_t*>(codes().bytes.data());
  }

  quant::Int8Order layout_;
};

std::shared_ptr<const StoredMatrix> claim_four_bits(TensorClaims& claims, const std::string& name,
                                                    Storage storage, const ModuleSpec& module) {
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
  std::vector<StoredTensor> tensors{claims.claim(name + ".weight")};
  const int block_size = state.size("blocksize");
  if (!quant::is_block_size(block_size))
    throw state.bad_value("blocksize", "a power of two from 32 to 4096");
  const std::int64_t weights = module.rows * module.cols;
  if (std::ssize(tensors.front().bytes) != divide_up(weights, 2)) {
    claims.claim(name + ".weight", DType::uint8, {divide_up(weights, 2), 1});
  }
  // bitsandbytes dequantizes with its own code book, whatever this tensor holds.
  if (claims.has(name + ".weight.quant_map")) claims.claim(name + ".weight.quant_map");

  const bool nested = claims.has(name + ".weight.nested_absmax");
  const std::int64_t blocks = divide_up(weights, block_size);
  tensors.push_back(
      claims.claim(name + ".weight.absmax", nested ? DType::uint8 : DType::float32, {blocks}));
  std::optional<float> offset = 0.0F;
  if (nested) {
    if (state.size("nested_blocksize") != kGroup) throw state.bad_value("nested_blocksize", "256");
    offset = state.get<float>("nested_offset");
    tensors.push_back(
        claims.claim(name + ".weight.nested_absmax", DType::float32, {divide_up(blocks, kGroup)}));
    tensors.push_back(claims.claim(name + ".weight.nested_quant_map", DType::float32, {256}));
  }
  if (!offset) throw state.bad_value("nested_offset", "a number");
  StoredType type = bitsandbytes_type(storage, block_size, nested, module.cols);
  type.dtype = dtype;
  return std::make_shared<StoredFourBits>(std::move(type), module, std::move(tensors), *offset);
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

std::shared_ptr<const StoredMatrix> claim_int8(TensorClaims& claims, const std::string& name,
                                               const ModuleSpec& module) {
  const quant::Int8Order order = claims.has(name + ".weight_format")
                                     ? read_order(claims.claim(name + ".weight_format"))
                                     : quant::Int8Order::rows;
  std::vector<StoredTensor> tensors{
      claims.claim(name + ".weight", DType::int8,
                   quant::saved_shape(order, module.rows, module.cols)),
      claims.claim(name + ".SCB", DType::float32, {module.rows})};
  StoredType type = bitsandbytes_type(Storage::int8, Quantization().block_size, false, module.cols);
  type.dtype = DType::float16;
  return std::make_shared<StoredInt8>(std::move(type), module, std::move(tensors), order);
}

class BitsAndBytesFormat final : public CheckpointFormat {
 public:
  explicit BitsAndBytesFormat(QuantConfig config) : config_(std::move(config)) {}

  std::string name() const override { return "bitsandbytes"; }
  QuantConfig quant_config() const override { return config_; }

  std::span<const std::string_view> marker_suffixes() const override {
    static constexpr auto kSuffixes = std::to_array<std::string_view>(
        {".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4", ".SCB"});
    return kSuffixes;
  }

  std::shared_ptr<const StoredMatrix> claim(TensorClaims& claims, const std::string& name,
                                            const ModulePlan& module) const override {
    for (const Storage storage : {Storage::nf4, Storage::fp4}) {
      if (claims.has(state_name(name, storage)))
        return claim_four_bits(claims, name, storage, module.spec);
    }
    return claim_int8(claims, name, module.spec);
  }

  std::optional<StoredType> declared_type(const ModulePlan& module) const override {
    const Quantization how = config_.quantization.value_or(Quantization());
    return bitsandbytes_type(how.storage, how.block_size, how.double_quant, module.spec.cols);
  }

 private:
  QuantConfig config_;
};

template <class Values>
void put(CheckpointWriter& writer, TensorHeader header, const Values& values) {
  writer.begin(std::move(header));
  writer.write(std::as_bytes(std::span(values)));
}

}  // namespace

std::shared_ptr<const CheckpointFormat> read_bitsandbytes_format(const Config& config) {
  QuantConfig declared = read_quant_config(config);
  if (!declared.quantization) return nullptr;
  return std::make_shared<BitsAndBytesFormat>(std::move(declared));
}

std::shared_ptr<const CheckpointFormat> undeclared_bitsandbytes_format() {
  return std::make_shared<BitsAndBytesFormat>(QuantConfig());
}

void read_quantized(const StoredMatrix& stored, FourBitModule& result) {
  dynamic_cast<const StoredFourBits&>(stored).read_whole(result);
}

void read_quantized(const StoredMatrix& stored, quant::Int8Matrix& result) {
  dynamic_cast<const StoredInt8&>(stored).read_whole(result);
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
