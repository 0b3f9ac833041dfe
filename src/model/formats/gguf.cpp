// A module keeps the scheme of its tensors where it can. It gets a finer one, with the same
// weights, if its tensors differ in type, or if its columns have been reordered or its rows scaled.
#include "model/formats/gguf.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "formats/gguf/blocks.h"
#include "model/gguf/model_file.h"
#include "model/gguf/module_rows.h"

namespace kbit {
namespace {

/// The size of the aligned runs of columns that `order` keeps together, or 0 if it is empty.
int kept_column_runs(const GgufOrder& order) {
  std::int64_t size = std::ssize(order);
  for (std::int64_t col = 1; col < std::ssize(order); ++col) {
    if (order[col] != order[col - 1] + 1) size = std::gcd(size, std::gcd(col, order[col]));
  }
  return static_cast<int>(size);
}

bool have_same_codes(const QuantScheme& a, const QuantScheme& b) {
  return a.codes == b.codes && a.bits == b.bits && a.has_offset == b.has_offset;
}

/// The coarsest scheme that holds the weights of all parts. The values of every table are integers
/// of 8 bits, or halves of such.
QuantScheme common_scheme(const GgufModuleRows& module) {
  const auto integer_bits = [](const QuantScheme& scheme) {
    return scheme.codes == Codes::integer ? scheme.bits : 8;
  };
  QuantScheme common = module.parts().front().quantized->scheme();
  for (const GgufModuleRows::Part& part : module.parts()) {
    const QuantScheme& own = part.quantized->scheme();
    if (own == common) continue;
    common.has_super_blocks = false;
    common.group_size = std::gcd(common.group_size, own.group_size);
    if (have_same_codes(common, own)) continue;
    common.bits = std::max(integer_bits(common), integer_bits(own));
    common.codes = Codes::integer;
    common.has_offset = common.has_offset || own.has_offset;
  }
  const GgufRowMap& map = module.map();
  common.group_size = std::gcd(common.group_size, kept_column_runs(map.column_order));
  if (!map.column_order.empty() || map.scales_rows()) common.has_super_blocks = false;
  return common;
}

StoredType stored_type_of(const GgufModuleRows& module) {
  std::vector<std::string> names;
  for (const GgufModuleRows::Part& part : module.parts()) {
    std::string name = gguf::name_of(part.tensor.type);
    if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
  }
  return {.name = fmt::to_string(fmt::join(names, "+")), .scheme = common_scheme(module)};
}

std::vector<StoredTensor> stored_tensors_of(const GgufModuleRows& module) {
  std::vector<StoredTensor> tensors;
  tensors.reserve(module.parts().size());
  for (const GgufModuleRows::Part& part : module.parts()) tensors.push_back(part.tensor.stored());
  return tensors;
}

/// Rewrites rows in a scheme that `common_scheme` chose.
class SchemeConverter {
 public:
  SchemeConverter(const QuantScheme& from, const QuantScheme& to) : from_(from), to_(to) {
    std::iota(codes_.begin(), codes_.end(), 0);
    if (have_same_codes(from, to)) return;
    unit_ = from.codes == Codes::e2m1 ? 0.5F : 1;
    zero_ = from.has_offset ? 0 : static_cast<float>(1 << (to.bits - 1));
    for (int code = 0; code < 1 << from.bits; ++code)
      codes_[code] = static_cast<std::uint8_t>(code_values(from)[code] / unit_ + zero_);
  }

  /// Divides the weights by `factor`, and undoes `order`.
  void operator()(const quant::QuantizedRow& in, std::int64_t cols, float factor,
                  const GgufOrder& order, const quant::QuantizedRow& out) const {
    const int size = to_.group_size;
    for (std::int64_t col = 0; col < cols; col += size) {
      const std::int64_t target = order.empty() ? col : order[col];
      if (have_same_codes(from_, to_)) {
        std::copy_n(in.codes + col, size, out.codes + target);
      } else {
        for (int i = 0; i < size; ++i) out.codes[target + i] = codes_[in.codes[col + i]];
      }
      const std::int64_t group = col / from_.group_size;
      const float scale = out.scales[target / size] = in.scales[group] * unit_ / factor;
      if (to_.has_offset)
        out.offsets[target / size] = from_.has_offset ? in.offsets[group] / factor : -zero_ * scale;
    }
  }

 private:
  QuantScheme from_;
  QuantScheme to_;
  std::array<std::uint8_t, 256> codes_{};
  /// A new code c stands for (c - zero) * unit in the old scheme.
  float unit_ = 1;
  float zero_ = 0;
};

class GgufMatrix final : public StoredMatrix {
 public:
  GgufMatrix(std::shared_ptr<const GgufModuleRows> module, const ModuleSpec& spec)
      : StoredMatrix(stored_type_of(*module), spec.rows, spec.cols, stored_tensors_of(*module)),
        module_(std::move(module)) {}

  void fill(Range wanted, quant::QuantizedRows& out, std::int64_t at) const override {
    const GgufOrder& order = module_->map().column_order;
    quant::QuantizedRows stored;
    module_->map().for_each_run(wanted, [&](const GgufRowMap::Run& run) {
      const quant::QuantizedSource& source = *module_->parts()[run.tensor].quantized;
      const Range own{run.first, run.rows.count};
      const std::int64_t place = at + run.rows.first - wanted.first;
      if (source.scheme() == scheme() && order.empty() && run.factor == 1)
        return source.fill(own, out, place);
      source.read(own, stored);
      const SchemeConverter convert_row(source.scheme(), scheme());
      for (std::int64_t row = 0; row < own.count; ++row)
        convert_row(stored[row], cols(), run.factor, order, out[place + row]);
    });
  }

  void page_in(Range wanted) const override { page(wanted, &QuantizedSource::page_in); }
  void page_out(Range wanted) const override { page(wanted, &QuantizedSource::page_out); }

 private:
  /// Calls `action` once for each tensor, with all rows from the first wanted one to the last.
  void page(Range wanted, void (QuantizedSource::*action)(Range) const) const {
    std::map<size_t, std::pair<std::int64_t, std::int64_t>> bounds;
    module_->map().for_each_run(wanted, [&](const GgufRowMap::Run& run) {
      auto& [first, end] = bounds.try_emplace(run.tensor, run.first, run.first).first->second;
      first = std::min(first, run.first);
      end = std::max(end, run.first + run.rows.count);
    });
    for (const auto& [tensor, own] : bounds)
      (*module_->parts()[tensor].quantized.*action)({own.first, own.second - own.first});
  }

  std::shared_ptr<const GgufModuleRows> module_;
};

/// The names of the values of `general.file_type` that are mixes of several types.
constexpr auto kGgufMixNames = std::to_array<std::pair<int, std::string_view>>({
    {2, "Q4_0"},
    {3, "Q4_1"},
    {8, "Q5_0"},
    {9, "Q5_1"},
    {10, "Q2_K"},
    {11, "Q3_K_S"},
    {12, "Q3_K_M"},
    {13, "Q3_K_L"},
    {14, "Q4_K_S"},
    {15, "Q4_K_M"},
    {16, "Q5_K_S"},
    {17, "Q5_K_M"},
    {18, "Q6_K"},
    {21, "Q2_K_S"},
    {25, "IQ4_NL"},
    {30, "IQ4_XS"},
});

/// The quantized type that takes the most bytes, or else the float type that does.
gguf::Type usual_gguf_type(const gguf::Reader& file) {
  std::map<gguf::Type, std::uint64_t> sizes{{gguf::Type::f32, 0}};
  for (const auto& [name, tensor] : file.tensors()) sizes[tensor.type] += tensor.bytes.size();
  const auto rank = [](const auto& size) {
    return std::pair(!gguf::float_type(size.first), size.second);
  };
  return std::ranges::max_element(sizes, {}, rank)->first;
}

class GgufFormat final : public CheckpointFormat {
 public:
  GgufFormat(gguf::Type usual, std::string type_name)
      : usual_(usual), name_(std::move(type_name)) {}

  std::string name() const override { return name_; }
  std::span<const std::string_view> marker_suffixes() const override {
    return {&kGgufBlocksSuffix, 1};
  }

  std::shared_ptr<const StoredMatrix> claim(TensorClaims& claims, const std::string& module_name,
                                            const ModulePlan& module) const override {
    const StoredTensor& marker = claims.claim(module_name + std::string(kGgufBlocksSuffix));
    return std::make_shared<GgufMatrix>(
        std::static_pointer_cast<const GgufModuleRows>(marker.gathered), module.spec);
  }

  std::optional<StoredType> declared_type(const ModulePlan& module) const override {
    if (module.spec.is_router || module.spec.cols % gguf::block_size(usual_) != 0) return {};
    return StoredType{.name = gguf::name_of(usual_), .scheme = gguf::scheme_of(usual_)};
  }

 private:
  gguf::Type usual_;
  std::string name_;
};

}  // namespace

std::string gguf_type_name(const gguf::Reader& file) {
  const auto file_type = file.keys().find<std::int64_t>("general.file_type");
  for (const auto& [number, mix] : kGgufMixNames) {
    if (file_type == number) return std::string(mix);
  }
  return gguf::name_of(usual_gguf_type(file));
}

std::shared_ptr<const CheckpointFormat> read_gguf_format(const gguf::Reader& file) {
  const gguf::Type usual = usual_gguf_type(file);
  if (gguf::float_type(usual)) return nullptr;
  return std::make_shared<GgufFormat>(usual, gguf_type_name(file));
}

}  // namespace kbit
