#include "formats/safetensors_header.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/utf8.h"

namespace kbit {
namespace {

constexpr std::string_view kMetadataKey = "__metadata__";

struct DTypeCode {
  std::string_view code;
  DType dtype;
};

constexpr std::array<DTypeCode, 16> kDTypeCodes{{
    {"BOOL", DType::boolean},
    {"U8", DType::uint8},
    {"U16", DType::uint16},
    {"U32", DType::uint32},
    {"U64", DType::uint64},
    {"I8", DType::int8},
    {"I16", DType::int16},
    {"I32", DType::int32},
    {"I64", DType::int64},
    {"F8_E4M3", DType::float8_e4m3},
    {"F8_E5M2", DType::float8_e5m2},
    {"F8_E8M0", DType::float8_e8m0},
    {"F16", DType::float16},
    {"BF16", DType::bfloat16},
    {"F32", DType::float32},
    {"F64", DType::float64},
}};

// Reads the header as a stream of events. A parsed document would hide repeated keys, and would
// take gigabytes for a hostile header of the largest size allowed.
class HeaderReader {
 public:
  std::vector<HeaderEntry> take_entries() { return std::move(entries_); }

  bool key(std::string& text) {
    if (depth_ == kInHeader) {
      if (!names_.insert(text).second) throw error("the key '{:.200}' appears twice", text);
      name_ = std::move(text);
      field_.clear();
    } else if (depth_ == kInEntry) {
      field_ = std::move(text);
    }
    return true;
  }

  bool start_object(size_t /*size*/) {
    if (depth_ > kInHeader) other_value();
    return descend();
  }

  bool end_object() {
    if (--depth_ == kInHeader && name_ != kMetadataKey) finish_entry();
    return true;
  }

  bool start_array(size_t /*size*/) {
    Numbers* list = current_list();
    if (depth_ == kInEntry && list != nullptr && !*list) {
      list->emplace();
    } else {
      other_value();
    }
    return descend();
  }

  bool end_array() {
    --depth_;
    return true;
  }

  bool string(std::string& text) {
    if (depth_ == kInEntry && name_ == kMetadataKey) return true;
    if (depth_ != kInEntry || field_ != "dtype" || dtype_) return other_value();
    const auto* known = std::ranges::find(kDTypeCodes, text, &DTypeCode::code);
    if (known == kDTypeCodes.end()) {
      throw error("tensor '{:.200}' has the type '{:.40}', which kbit cannot read", name_, text)
          .cure("use a checkpoint of this model in bfloat16, float16 or float32");
    }
    dtype_ = known->dtype;
    return true;
  }

  bool number_unsigned(std::uint64_t number) {
    constexpr size_t kMaxRank = 64;
    Numbers* list = current_list();
    if (depth_ != kInList || list == nullptr || (*list)->size() == kMaxRank ||
        !std::in_range<std::int64_t>(number)) {
      return other_value();
    }
    (*list)->push_back(static_cast<std::int64_t>(number));
    return true;
  }

  bool null() const { return (depth_ == kInHeader && name_ == kMetadataKey) || other_value(); }
  bool boolean(bool /*value*/) const { return other_value(); }
  bool number_integer(std::int64_t /*value*/) const { return other_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) const { return other_value(); }
  bool binary(nlohmann::json::binary_t& /*value*/) const { return other_value(); }

  static bool parse_error(size_t position, const std::string& /*token*/,
                          const std::exception& /*failure*/) {
    throw error("the header is not valid JSON at its byte {}", position);
  }

 private:
  using Numbers = std::optional<std::vector<std::int64_t>>;
  static constexpr int kInHeader = 1;
  static constexpr int kInEntry = 2;
  static constexpr int kInList = 3;

  bool descend() {
    constexpr int kMaxDepth = 32;
    if (++depth_ > kMaxDepth) throw error("the header is nested too deeply");
    return true;
  }

  Numbers* current_list() {
    if (name_ == kMetadataKey) return nullptr;
    if (field_ == "shape") return &shape_;
    return field_ == "data_offsets" ? &offsets_ : nullptr;
  }

  // Accepts a value only inside a field that the format does not define.
  bool other_value() const {
    if (depth_ < kInHeader) throw error("the header is not a JSON object");
    if (depth_ == kInHeader) throw error("the entry '{:.200}' is not an object", name_);
    if (name_ == kMetadataKey) throw error("the metadata '{:.200}' is not a string", field_);
    if (field_ == "dtype" || field_ == "shape" || field_ == "data_offsets") {
      throw error("tensor '{:.200}' has an invalid {}", name_, field_);
    }
    return true;
  }

  void finish_entry() {
    if (!dtype_ || !shape_ || !offsets_ || offsets_->size() != 2) {
      throw error("tensor '{:.200}' needs a dtype, a shape and two data_offsets", name_);
    }
    HeaderEntry entry{.tensor = {name_, *dtype_, std::move(*shape_)},
                      .begin = static_cast<std::uint64_t>(offsets_->front()),
                      .end = static_cast<std::uint64_t>(offsets_->back())};
    const std::uint64_t bytes = stored_bytes(entry.tensor);
    if (entry.begin + bytes != entry.end) {
      throw error("tensor '{:.200}' is {} [{}], which takes {} bytes, but lies from {} to {}",
                  name_, name_of(*dtype_), fmt::join(entry.tensor.shape, ", "), bytes, entry.begin,
                  entry.end);
    }
    entries_.push_back(std::move(entry));
    dtype_.reset();
    shape_.reset();
    offsets_.reset();
  }

  int depth_ = 0;
  std::string name_;
  std::string field_;
  std::optional<DType> dtype_;
  Numbers shape_;
  Numbers offsets_;
  std::set<std::string> names_;
  std::vector<HeaderEntry> entries_;
};

}  // namespace

std::uint64_t stored_bytes(const TensorHeader& tensor) {
  // An extent of 0 counts as 1 here, so that no product of some of the extents overflows later.
  auto bytes = static_cast<std::int64_t>(size_of(tensor.dtype));
  bool empty = false;
  for (const std::int64_t extent : tensor.shape) {
    if (extent < 0 || extent > std::numeric_limits<std::int64_t>::max() / bytes) {
      throw error("tensor '{:.200}' has the impossible shape [{}]", tensor.name,
                  fmt::join(tensor.shape, ", "));
    }
    bytes *= std::max<std::int64_t>(extent, 1);
    empty |= extent == 0;
  }
  return empty ? 0 : static_cast<std::uint64_t>(bytes);
}

std::vector<HeaderEntry> parse_safetensors_header(std::string_view json) {
  HeaderReader reader;
  nlohmann::json::sax_parse(json, &reader);
  std::vector<HeaderEntry> entries = reader.take_entries();
  std::ranges::sort(entries, [](const HeaderEntry& a, const HeaderEntry& b) {
    return std::tie(a.begin, a.end, a.tensor.name) < std::tie(b.begin, b.end, b.tensor.name);
  });
  std::uint64_t covered = 0;
  for (const HeaderEntry& entry : entries) {
    if (entry.begin != covered) {
      throw error("tensor '{:.200}' begins at {} instead of {}, leaving {}", entry.tensor.name,
                  entry.begin, covered, entry.begin > covered ? "a gap" : "an overlap");
    }
    covered = entry.end;
  }
  return entries;
}

std::string format_safetensors_header(const std::vector<HeaderEntry>& entries,
                                      const std::map<std::string, std::string>& metadata) {
  nlohmann::json header = nlohmann::json::object();
  for (const auto& [key, value] : metadata) {
    utf8::require_valid(key, "a metadata key");
    utf8::require_valid(value, "a metadata value");
    header[std::string(kMetadataKey)][key] = value;
  }
  for (const auto& [tensor, begin, end] : entries) {
    utf8::require_valid(tensor.name, "a tensor's name");
    if (tensor.name == kMetadataKey || header.contains(tensor.name)) {
      throw error("cannot write a tensor named '{}': the name is taken", tensor.name);
    }
    const auto* known = std::ranges::find(kDTypeCodes, tensor.dtype, &DTypeCode::dtype);
    KBIT_CHECK(known != kDTypeCodes.end());
    header[tensor.name] = {
        {"dtype", known->code}, {"shape", tensor.shape}, {"data_offsets", {begin, end}}};
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  return text;
}

}  // namespace kbit
