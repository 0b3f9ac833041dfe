// Turns the metadata of a GGUF model into the config that transformers would have for it. An absent
// key has the default that llama.cpp gives it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "formats/gguf/reader.h"
#include "model/gguf/architecture.h"

namespace kbit {

/// Reads the keys under the architecture's prefix, and records which were read. The others would be
/// settings that the config lacks.
class GgufConfigReader {
 public:
  /// Fills `config` with the sizes that all architectures have, under Llama's names.
  explicit GgufConfigReader(const gguf::Reader& reader);

  template <class T>
  std::optional<T> find(std::string_view key) {
    return reader_.keys().find<T>(take(key));
  }
  bool has(std::string_view key) const { return reader_.keys().has(prefixed(key)); }
  bool is_list(std::string_view key) const {
    return has(key) && reader_.keys().is_array(prefixed(key));
  }
  /// A whole number from 0 on, which is required unless there is a fallback.
  int size(std::string_view key, std::optional<int> fallback = std::nullopt);
  /// A finite number, which is required unless there is a fallback.
  double number(std::string_view key, std::optional<double> fallback = std::nullopt);
  /// Like `number`, for a key in which 0 stands for the fallback too.
  double nonzero(std::string_view key, double fallback);
  /// A size or a flag for each layer. The file may give one for all.
  std::vector<int> by_layer(std::string_view key, std::optional<int> fallback = std::nullopt);
  /// The size that all layers have, apart from those with 0.
  int common_size(std::string_view key, std::optional<int> fallback = std::nullopt);
  /// Refuses the file if `key` is there with another size than `supported`.
  void require_size(std::string_view key, int supported);
  /// The error for a value that changes the network in a way that kbit lacks.
  Error unsupported(std::string_view key, std::string_view problem) const;
  /// Lets the keys that start with `start` go unread.
  void ignore(std::string_view start);
  /// Throws if a key that may change the network has not been read.
  void require_all_read();

  /// Whether any layer has a tensor of this name, such as "attn_q.bias".
  bool has_tensor(std::string_view name) const;
  bool has_tensor(int layer, std::string_view name) const;
  /// The values of a small tensor, or none if it is absent.
  std::vector<float> values(std::string_view name) const;

  /// The value for `rope_parameters`, in heads of which RoPE turns `dims` values.
  Json rope(int dims);
  /// Sets `layer_types` to `if_set` for the layers whose flag is set, and else to full attention.
  void set_layer_types(const std::vector<int>& flags, std::string_view if_set);

  const GgufArchitecture& architecture;
  Json config = Json::object();
  /// The `model_type` of the model around this one, if transformers has no class for it alone.
  std::string_view wrapper;
  /// The number of layers, without those for multi-token prediction.
  int layers = 0;
  int hidden_size = 0;
  int heads = 0;
  int head_dim = 0;
  int context = 0;

 private:
  std::string prefixed(std::string_view key) const { return prefix_ + std::string(key); }
  /// Marks a key as read, and gives its full name.
  const std::string& take(std::string_view key) { return *read_.insert(prefixed(key)).first; }
  int checked_size(std::string_view key, std::int64_t value) const;
  void read_token_ids();

  const gguf::Reader& reader_;
  std::string prefix_;
  std::set<std::string, std::less<>> read_;
};

/// The double that prints as `value` does, such as 1e-5 for the nearest float to that.
double shortest_double(float value);

}  // namespace kbit
