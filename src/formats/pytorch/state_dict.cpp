#include "formats/pytorch/state_dict.h"

#include <array>
#include <optional>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "formats/file_checks.h"
#include "formats/pytorch/pickle.h"
#include "formats/pytorch/strided.h"
#include "formats/pytorch/zip.h"
#include "formats/safetensors_header.h"

namespace kbit::pytorch {
namespace {

using Kind = PickleValue::Kind;

constexpr std::string_view kRebuildTensor = "torch._utils._rebuild_tensor_v2";
constexpr std::string_view kRebuildParameter = "torch._utils._rebuild_parameter";
constexpr const char* kConvertCure =
    "convert the model by loading it in transformers and calling save_pretrained";

std::optional<DType> storage_type(std::string_view global) {
  constexpr std::array<std::pair<std::string_view, DType>, 10> kTypes{{
      {"torch.BoolStorage", DType::boolean},
      {"torch.ByteStorage", DType::uint8},
      {"torch.CharStorage", DType::int8},
      {"torch.ShortStorage", DType::int16},
      {"torch.IntStorage", DType::int32},
      {"torch.LongStorage", DType::int64},
      {"torch.HalfStorage", DType::float16},
      {"torch.BFloat16Storage", DType::bfloat16},
      {"torch.FloatStorage", DType::float32},
      {"torch.DoubleStorage", DType::float64},
  }};
  for (const auto& [name, dtype] : kTypes) {
    if (name == global) return dtype;
  }
  return std::nullopt;
}

bool is_allowed(std::string_view global) {
  return global == kRebuildTensor || global == kRebuildParameter || storage_type(global);
}

bool is_call_of(const PickleValue& value, std::string_view global) {
  return value.kind == Kind::call && value.items[0]->text == global;
}

std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

void reject_other_containers(std::string_view content, const fs::path& path) {
  // The pickle of the number that the old format begins with, after the protocol's two bytes.
  constexpr std::string_view kLegacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46";
  if (content.starts_with("PK")) return;
  if (content.starts_with('\x80') && content.substr(0, 32).find(kLegacyMagic) != content.npos) {
    throw error("{} is in the legacy format of PyTorch before 1.6, which kbit cannot read",
                path.string())
        .cure("{}", kConvertCure);
  }
  reject_lfs_pointer(path);
  throw error("{} is not a PyTorch file: its {} bytes do not begin a ZIP archive", path.string(),
              content.size())
      .cure("{}", cure_for_damaged(path));
}

class StateDictReader {
 public:
  StateDictReader(fs::path path, std::shared_ptr<const MappedFile> file, std::string_view content)
      : path_(std::move(path)),
        file_(std::move(file)),
        entries_(read_zip(content)),
        copy_budget_(2 * content.size() + kSpareCopyBytes) {}

  std::vector<StoredTensor> read() {
    const Pickle pickle(find_pickle(), is_allowed);
    if (const auto order = entry("byteorder"); order && *order != "little") {
      throw error("its byte order is '{:.20}', not little-endian", *order).cure("{}", kConvertCure);
    }
    const PickleValue& dict = pickle.root();
    if (dict.kind != Kind::dict) throw error("it holds no dictionary").cure("{}", kConvertCure);
    if (dict.items.size() / 2 > kMaxTensors) throw error("it has over {} tensors", kMaxTensors);

    std::vector<StoredTensor> tensors;
    std::set<std::string_view> names;
    for (size_t i = 0; i < dict.items.size(); i += 2) {
      if (dict.items[i]->kind != Kind::string) throw error("a tensor's name is not a string");
      name_ = dict.items[i]->text;
      utf8::require_valid(name_, "a tensor's name");
      if (!names.insert(name_).second) throw error("the key '{:.200}' appears twice", name_);
      tensors.push_back(read_tensor(*dict.items[i + 1]));
    }
    return tensors;
  }

 private:
  static constexpr size_t kMaxTensors = 200'000;
  static constexpr size_t kMaxRank = 64;
  static constexpr size_t kMaxKeyBytes = 255;
  static constexpr size_t kSpareCopyBytes = 16 << 20;

  struct Storage {
    DType dtype;
    std::int64_t elements;
    std::span<const std::byte> bytes;
  };

  // Everything is in one top folder, which is named after the file as it was first saved.
  std::string_view find_pickle() {
    for (const auto& [name, content] : entries_) {
      folder_ = name.substr(0, name.find('/') + 1);
      if (name.substr(folder_.size()) == "data.pkl") return content;
    }
    throw error("it is a ZIP archive without data.pkl, so torch.save did not write it");
  }

  std::optional<std::string_view> entry(std::string_view name) const {
    const auto found = entries_.find(std::string(folder_).append(name));
    return found == entries_.end() ? std::nullopt : std::optional(found->second);
  }

  void require(bool valid, const char* part) const {
    if (!valid) throw error("tensor '{:.200}' has invalid {}", name_, part);
  }

  std::int64_t count_in(const PickleValue& value, const char* part) const {
    require(value.kind == Kind::integer && value.number >= 0, part);
    return value.number;
  }

  std::vector<std::int64_t> counts_in(const PickleValue& value, const char* part) const {
    require(value.kind == Kind::tuple && value.items.size() <= kMaxRank, part);
    std::vector<std::int64_t> counts;
    counts.reserve(value.items.size());
    for (const PickleValue* item : value.items) counts.push_back(count_in(*item, part));
    return counts;
  }

  // ("storage", type, key, device, elements)
  Storage read_storage(const PickleValue& id) const {
    require(id.kind == Kind::persistent_id && id.items[0]->kind == Kind::tuple, "storage");
    const std::vector<PickleValue*>& fields = id.items[0]->items;
    require(fields.size() == 5 && fields[0]->text == "storage" && fields[1]->kind == Kind::global &&
                fields[2]->kind == Kind::string && fields[2]->text.size() <= kMaxKeyBytes,
            "storage");
    const std::optional<DType> dtype = storage_type(fields[1]->text);
    require(dtype.has_value(), "storage");
    const std::int64_t elements = count_in(*fields[4], "storage");

    const std::string key = fmt::format("data/{}", fields[2]->text);
    const std::optional<std::string_view> content = entry(key);
    if (!content) throw error("tensor '{:.200}' is stored in {}, which is missing", name_, key);
    if (std::cmp_greater(elements, content->size() / size_of(*dtype))) {
      throw error("tensor '{:.200}' needs {} elements of {} from {}, which has {} bytes", name_,
                  elements, name_of(*dtype), key, content->size());
    }
    return {*dtype, elements, bytes_of(*content)};
  }

  // (storage, offset, shape, strides, requires_grad, hooks[, metadata])
  const std::vector<PickleValue*>& tensor_arguments(const PickleValue& value) const {
    const PickleValue* call = &value;
    if (is_call_of(value, kRebuildParameter)) {
      require(!value.items[1]->items.empty(), "arguments");
      call = value.items[1]->items[0];
    }
    if (!is_call_of(*call, kRebuildTensor)) {
      throw error("its entry '{:.200}' is not a tensor", name_)
          .cure("save only the model's state_dict(), not a training checkpoint that contains it");
    }
    const std::vector<PickleValue*>& arguments = call->items[1]->items;
    require(arguments.size() == 6 || arguments.size() == 7, "arguments");
    // The metadata marks a tensor whose stored values are yet to be negated or conjugated.
    if (arguments.size() == 7 && !arguments[6]->items.empty()) {
      throw error("tensor '{:.200}' is a negated view", name_).cure("{}", kConvertCure);
    }
    return arguments;
  }

  StoredTensor read_tensor(const PickleValue& value) {
    StoredTensor tensor{.name = std::string(name_), .file = file_, .path = SharedPath(path_)};
    // Early int8 checkpoints of bitsandbytes name their layout with a string among the tensors.
    if (value.kind == Kind::string) {
      tensor.dtype = DType::uint8;
      tensor.shape = {std::ssize(value.text)};
      tensor.bytes = bytes_of(value.text);
      return tensor;
    }

    const std::vector<PickleValue*>& arguments = tensor_arguments(value);
    const Storage storage = read_storage(*arguments[0]);
    const StridedView view{.offset = count_in(*arguments[1], "offset"),
                           .shape = counts_in(*arguments[2], "shape"),
                           .strides = counts_in(*arguments[3], "strides")};
    require(view.strides.size() == view.shape.size(), "strides");
    tensor.dtype = storage.dtype;
    tensor.shape = view.shape;
    const std::uint64_t bytes = stored_bytes({tensor.name, tensor.dtype, tensor.shape});
    if (bytes == 0) return tensor;
    if (!view.fits_in(storage.elements)) {
      throw error(
          "tensor '{:.200}' with shape [{}], strides [{}] and offset {} reaches beyond the {} "
          "elements of its storage",
          name_, fmt::join(view.shape, ", "), fmt::join(view.strides, ", "), view.offset,
          storage.elements);
    }

    if (view.is_contiguous()) {
      tensor.bytes = storage.bytes.subspan(view.offset * size_of(tensor.dtype), bytes);
      return tensor;
    }
    // With strides of 0, a few bytes of file could ask for any amount of memory.
    if (bytes > copy_budget_) {
      throw error("its non-contiguous tensors, up to '{:.200}', are far larger than the file",
                  name_)
          .cure("{}", kConvertCure);
    }
    copy_budget_ -= bytes;
    tensor.file =
        std::make_shared<const MappedFile>(view.gather(storage.bytes, size_of(tensor.dtype)));
    tensor.bytes = tensor.file->bytes();
    file_->release(storage.bytes);
    return tensor;
  }

  fs::path path_;
  std::shared_ptr<const MappedFile> file_;
  ZipEntries entries_;
  std::uint64_t copy_budget_;
  /// The archive's top folder, with its trailing slash.
  std::string_view folder_;
  /// The name of the tensor being read.
  std::string_view name_;
};

}  // namespace

std::vector<StoredTensor> read_state_dict(const fs::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const std::string_view content = as_chars(file->bytes());
  reject_other_containers(content, path);
  try {
    std::vector<StoredTensor> tensors = StateDictReader(path, file, content).read();
    // Each entry's header brought the pages around it into memory.
    file->release(file->bytes());
    return tensors;
  } catch (const Error& failure) {
    throw unreadable_file(path, failure);
  }
}

}  // namespace kbit::pytorch
