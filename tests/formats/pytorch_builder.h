// Builds the pickles and archives of torch.save piece by piece, so that tests can get any one
// wrong.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace kbit::test {

inline std::string little_endian(std::uint64_t number, int bytes) {
  std::string text;
  for (int byte = 0; byte < bytes; ++byte) text += static_cast<char>(number >> (8 * byte));
  return text;
}

namespace pickled {

inline std::string integer(std::int64_t number) {
  return std::in_range<std::int32_t>(number) ? "J" + little_endian(number, 4)
                                             : "\x8a\x08" + little_endian(number, 8);
}

inline std::string text(const std::string& value) {
  return "X" + little_endian(value.size(), 4) + value;
}

inline std::string tuple(const std::vector<std::int64_t>& numbers) {
  std::string items;
  for (const std::int64_t number : numbers) items += integer(number);
  return "(" + items + "t";
}

inline const std::string kEmptyOrderedDict = "ccollections\nOrderedDict\n)R";

/// By default, the whole of a storage of twelve 16-bit elements.
struct Tensor {
  std::int64_t offset = 0;
  std::vector<std::int64_t> shape = {3, 4};
  std::vector<std::int64_t> strides = {4, 1};
  std::string type = "BFloat16Storage";
  std::string key = "0";
  std::int64_t elements = 12;
  std::string metadata;
};

inline std::string tensor(const Tensor& t) {
  const std::string storage = "(" + text("storage") + "ctorch\n" + t.type + "\n" + text(t.key) +
                              text("cuda:0") + integer(t.elements) + "tQ";
  return "ctorch._utils\n_rebuild_tensor_v2\n(" + storage + integer(t.offset) + tuple(t.shape) +
         tuple(t.strides) + "\x89" + kEmptyOrderedDict + t.metadata + "tR";
}

inline std::string parameter(const std::string& data) {
  return "ctorch._utils\n_rebuild_parameter\n" + data + "\x88" + kEmptyOrderedDict + "\x87R";
}

inline std::string state_dict(const std::vector<std::pair<std::string, std::string>>& entries) {
  std::string items;
  for (const auto& [name, value] : entries) items += text(name) + value;
  return "\x80\x02" + kEmptyOrderedDict + "(" + items + "u}" + text("_metadata") + "}sb.";
}

}  // namespace pickled

struct ZipOptions {
  bool zip64 = false;
  int method = 0;
  std::string comment;
};

inline std::string zip(const std::vector<std::pair<std::string, std::string>>& entries,
                       const ZipOptions& options = {}) {
  const auto zeros = [](size_t count) { return std::string(count, '\0'); };
  const auto narrow = [&](std::uint64_t number, int bytes) {
    return little_endian(options.zip64 ? UINT64_MAX : number, bytes);
  };
  const std::string padding = "FB" + little_endian(3, 2) + "ZZZ";
  std::string body;
  std::string directory;
  for (const auto& [name, content] : entries) {
    const std::string size = little_endian(content.size(), 8);
    const std::string extra = options.zip64 ? padding + little_endian(1, 2) + little_endian(24, 2) +
                                                  size + size + little_endian(body.size(), 8)
                                            : "";
    directory += "PK\1\2" + zeros(6) + little_endian(options.method, 2) + zeros(8) +
                 narrow(content.size(), 4) + narrow(content.size(), 4) +
                 little_endian(name.size(), 2) + little_endian(extra.size(), 2) + zeros(10) +
                 narrow(body.size(), 4) + name + extra;
    // As in PyTorch's files, the local header gives no sizes, and has another extra field.
    body += "PK\3\4" + zeros(22) + little_endian(name.size(), 2) +
            little_endian(padding.size(), 2) + name + padding + content;
  }

  std::string archive = body + directory;
  if (options.zip64) {
    const std::string count = little_endian(entries.size(), 8);
    archive += "PK\6\6" + little_endian(44, 8) + zeros(12) + count + count +
               little_endian(directory.size(), 8) + little_endian(body.size(), 8) + "PK\6\7" +
               zeros(4) + little_endian(archive.size(), 8) + little_endian(1, 4);
  }
  return archive + "PK\5\6" + zeros(4) + narrow(entries.size(), 2) + narrow(entries.size(), 2) +
         narrow(directory.size(), 4) + narrow(body.size(), 4) +
         little_endian(options.comment.size(), 2) + options.comment;
}

}  // namespace kbit::test
