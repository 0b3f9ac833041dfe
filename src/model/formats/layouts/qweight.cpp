#include "model/formats/layouts/qweight.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "base/strings.h"
#include "model/formats/layouts/bit_stream.h"
#include "model/formats/layouts/column_order.h"
#include "model/formats/layouts/scales.h"
#include "model/loading/plan.h"

namespace kbit {
namespace {

class QweightMatrix final : public StoredMatrix {
 public:
  /// `parts` are qweight, scales and qzeros.
  QweightMatrix(StoredType stored, const ModuleSpec& spec, std::vector<StoredTensor> parts,
                std::vector<std::int32_t> order, const QweightLayout& layout)
      : StoredMatrix(std::move(stored), spec.rows, spec.cols, std::move(parts), Order::other),
        column_order_(std::move(order)),
        layout_(layout) {}

  std::span<const std::int32_t> column_order() const override { return column_order_; }

  void fill(Range range, quant::QuantizedRows& out, std::int64_t at) const override {
    layout_.read_codes(codes(), scheme().bits, range, cols(), out[at].codes);
    sort_columns(column_order_, range.count, out[at].codes);
    for (std::int64_t done = 0; done < range.count; done += kRowsAtOnce)
      fill_scales({range.first + done, std::min(kRowsAtOnce, range.count - done)}, out, at + done);
  }

 private:
  static constexpr std::int64_t kRowsAtOnce = 32;

  void fill_scales(Range range, quant::QuantizedRows& out, std::int64_t at) const {
    const StoredTensor& zeros = tensors()[2];
    std::array<quant::QuantizedRow, kRowsAtOnce> targets{};
    for (std::int64_t i = 0; i < range.count; ++i) targets[i] = out[at + i];
    std::array<float, kRowsAtOnce> scales{};
    for (std::int64_t group = 0; group < zeros.shape[0]; ++group) {
      read_scales(tensors()[1], {group * rows() + range.first, range.count}, scales.data());
      for (std::int64_t i = 0; i < range.count; ++i) targets[i].scales[group] = scales[i];
      if (!scheme().has_offset) continue;
      const std::byte* words = &zeros.bytes[4 * group * zeros.shape[1]];
      for (std::int64_t i = 0; i < range.count; ++i) {
        const int zero = layout_.zero_point(words, scheme().bits, range.first + i);
        targets[i].offsets[group] = -scales[i] * static_cast<float>(zero);
      }
    }
  }

  std::vector<std::int32_t> column_order_;
  const QweightLayout& layout_;
};

/// Old releases of AutoGPTQ save a bias of zeros for every module that has none.
void claim_zero_bias(TensorClaims& claims, const std::string& name) {
  if (!claims.has(name)) return;
  const StoredTensor& bias = claims.claim(name);
  if (is_all_zero(bias)) return;
  throw error("tensor {} in {} is not zero, and config.json gives its module no bias", name,
              bias.path.string())
      .cure("check that the config is the one that these weights were saved with");
}

class QweightFormat final : public CheckpointFormat {
 public:
  QweightFormat(QweightSettings settings, const QweightLayout& layout)
      : settings_(std::move(settings)), layout_(layout), group_sizes_{settings_.type.group_size} {
    for (const std::optional<QweightType>& other : settings_.other_types) {
      if (other) group_sizes_.insert(other->group_size);
    }
  }

  std::string name() const override { return settings_.name; }
  bool has_folded_scales() const override { return settings_.has_folded_scales; }

  std::span<const std::string_view> marker_suffixes() const override {
    static constexpr std::array<std::string_view, 1> kMarkers{".qweight"};
    return kMarkers;
  }

  std::optional<StoredType> declared_type(const ModulePlan& module) const override {
    const ModuleSpec& spec = module.spec;
    std::optional<QweightType> type;
    if (is_usually_quantized(module) ||
        (spec.id.name == ModuleName::head && settings_.quantizes_head)) {
      const std::optional<size_t> other = settings_.others.find(module);
      type = other ? settings_.other_types[*other] : settings_.type;
    }
    if (!type) return std::nullopt;
    return stored_type(*type, spec.cols);
  }

  std::shared_ptr<const StoredMatrix> claim(TensorClaims& claims, const std::string& prefix,
                                            const ModulePlan& module) const override {
    const ModuleSpec& spec = module.spec;
    QweightType type{.bits = bits_of(claims.claim(prefix + ".qweight"), spec),
                     .group_size = group_size_of(claims.claim(prefix + ".scales"), spec.cols)};
    const std::int64_t groups = divide_up(spec.cols, type.group_size);
    std::vector<StoredTensor> parts{claims.claim(prefix + ".qweight", DType::int32,
                                                 layout_.shape(spec.rows, spec.cols, type.bits)),
                                    claims.claim_weight(prefix + ".scales", {groups, spec.rows}),
                                    claims.claim(prefix + ".qzeros", DType::int32,
                                                 {groups, packed_words(spec.rows, type.bits)})};
    type.is_symmetric = has_only_midpoints(parts.back(), type.bits, spec.rows);
    if (!spec.has_bias) claim_zero_bias(claims, prefix + ".bias");

    std::vector<std::int32_t> order =
        claim_column_order(claims, prefix + ".g_idx", spec.cols, type.group_size);
    StoredType stored = stored_type(type, spec.cols);
    stored.scheme.has_permutation = !order.empty();
    return std::make_shared<QweightMatrix>(std::move(stored), spec, std::move(parts),
                                           std::move(order), layout_);
  }

  void normalize(TensorIndex& tensors, const Family& /*family*/,
                 const DecoderSpec& /*spec*/) const override {
    drop_activation_scales(tensors);
  }

 private:
  StoredType stored_type(const QweightType& type, std::int64_t cols) const {
    const std::int64_t size = type.group_size > 0 ? type.group_size : cols;
    return {.name = fmt::format("{} int{}", settings_.name, type.bits),
            .scheme = {.codes = Codes::integer,
                       .bits = type.bits,
                       .group_size = static_cast<int>(std::min(size, cols)),
                       .has_offset = !type.is_symmetric}};
  }

  /// If no width fits the tensor, this gives the config's, for the error to show.
  int bits_of(const StoredTensor& qweight, const ModuleSpec& spec) const {
    const auto fits = [&](int bits) {
      return qweight.shape == layout_.shape(spec.rows, spec.cols, bits);
    };
    if (fits(settings_.type.bits)) return settings_.type.bits;
    for (int bits = layout_.min_bits; bits <= layout_.max_bits; ++bits) {
      if (fits(bits)) return bits;
    }
    return settings_.type.bits;
  }

  /// The shapes alone do not settle the group size, since a row's last group may be shorter.
  int group_size_of(const StoredTensor& scales, std::int64_t cols) const {
    const std::int64_t groups = scales.shape.empty() ? 1 : scales.shape[0];
    if (groups == 1) return static_cast<int>(cols);
    const auto fits = [&](int size) { return size > 0 && divide_up(cols, size) == groups; };
    if (std::ranges::count_if(group_sizes_, fits) == 1)
      return *std::ranges::find_if(group_sizes_, fits);
    std::vector<std::string> sizes;
    sizes.reserve(group_sizes_.size());
    for (const int size : group_sizes_) sizes.push_back(std::to_string(size));
    throw error("tensor {} in {} has {} groups for {} inputs, and the config's group_size is {}",
                scales.name, scales.path.string(), groups, cols, first_few(sizes))
        .cure("check that the config is the one that these weights were saved with");
  }

  /// Whether every zero point is 2^(bits - 1). A config's `sym` is no proof of that.
  bool has_only_midpoints(const StoredTensor& zeros, int bits, std::int64_t rows) const {
    std::vector<std::byte> first(4 * zeros.shape[1]);
    zeros.file->copy(zeros.bytes.first(first.size()), first.data());
    for (std::int64_t row = 0; row < rows; ++row) {
      if (layout_.zero_point(first.data(), bits, row) != 1 << (bits - 1)) return false;
    }
    // Each group then equals the one before it.
    const size_t rest = zeros.bytes.size() - first.size();
    const bool repeats =
        std::memcmp(zeros.bytes.data(), zeros.bytes.data() + first.size(), rest) == 0;
    zeros.file->release(zeros.bytes);
    return repeats;
  }

  QweightSettings settings_;
  const QweightLayout& layout_;
  std::set<int> group_sizes_;
};

}  // namespace

void WordTile::load_transposed(const StoredTensor& tensor, Range rows, Range cols) {
  const std::int64_t stride = tensor.shape[1];
  const std::byte* first = tensor.bytes.data() + 4 * (rows.first * stride + cols.first);
  for (std::int64_t j = 0; j < rows.count; ++j) {
    for (std::int64_t i = 0; i < cols.count; ++i) words[i][j] = word_at(first, j * stride + i);
  }
}

QweightType QweightType::updated(const Config& config, const QweightLayout& layout) const {
  const QweightType type{config.get<int>("bits").value_or(bits),
                         config.get<int>("group_size").value_or(group_size),
                         config.get<bool>("sym").value_or(is_symmetric)};
  if (type.bits < layout.min_bits || type.bits > layout.max_bits) {
    throw config.unsupported("bits",
                             layout.min_bits == layout.max_bits
                                 ? fmt::to_string(layout.min_bits)
                                 : fmt::format("{} to {}", layout.min_bits, layout.max_bits));
  }
  if (type.group_size < 1 && type.group_size != -1)
    throw config.bad_value("group_size", "-1 or a positive number");
  return type;
}

void QweightSettings::add_override(const std::string& pattern,
                                   const std::optional<QweightType>& other) {
  others.add(pattern, other_types.size());
  other_types.push_back(other);
}

std::shared_ptr<const CheckpointFormat> make_qweight_format(QweightSettings settings,
                                                            const QweightLayout& layout) {
  return std::make_shared<QweightFormat>(std::move(settings), layout);
}

}  // namespace kbit
