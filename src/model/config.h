#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"

namespace kbit {

/// Typed access to a JSON object in one of a checkpoint's files. A null counts as absent, and a
/// value of the wrong kind is an Error that names the file and the key.
class Config {
 public:
  /// `origin` names the file in messages.
  Config(Json json, std::string origin);
  static Config read(const fs::path& path);

  /// This config, with `defaults` (a JSON object) for the keys that are absent rather than null.
  Config with_defaults(std::string_view defaults) const;
  /// This config, where asking for a key of `aliases` finds the key that it maps to.
  Config with_aliases(std::map<std::string, std::string> aliases) const;

  const std::string& origin() const { return origin_; }
  const Json& json() const { return *json_; }
  std::vector<std::string> keys() const;
  bool has(const std::string& key) const { return find(key) != nullptr; }

  /// For bool, int, float and std::string, and vectors of the last three. One value passes for a
  /// list of one.
  template <class T>
  std::optional<T> get(const std::string& key) const;

  /// A list, which is empty if absent.
  template <class T>
  std::vector<T> list(const std::string& key) const {
    return get<std::vector<T>>(key).value_or(std::vector<T>());
  }
  /// A boolean, which is false if absent.
  bool flag(const std::string& key) const { return get<bool>(key).value_or(false); }
  /// A whole number from 1 to `most`, which is required unless there is a fallback.
  int size(const std::string& key, std::optional<int> fallback = std::nullopt,
           int most = 1 << 24) const;
  /// A number above zero, which is required unless there is a fallback.
  float positive(const std::string& key, std::optional<float> fallback = std::nullopt) const;
  /// A list of a lower and an upper bound, from 0 on. The upper one may be infinite.
  std::optional<std::pair<float, float>> bounds(const std::string& key) const;
  /// A nested object; an empty one if absent.
  Config section(const std::string& key) const;

  /// Refuses the model if `key` is there with another value than `supported`, which is JSON.
  void require(const std::string& key, std::string_view supported) const;
  /// The error for a key whose value is valid, but changes the network in a way that kbit lacks.
  Error unsupported(const std::string& key, std::string_view supported) const;
  /// The error for a key whose value is not `expected`.
  Error bad_value(const std::string& key, std::string_view expected) const;

 private:
  const std::string& spelled(const std::string& key) const;
  const Json* find(const std::string& key) const;
  std::string shown(const std::string& key) const;

  std::shared_ptr<const Json> json_;
  std::string origin_;
  std::map<std::string, std::string> aliases_;
};

}  // namespace kbit
