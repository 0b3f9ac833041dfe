#pragma once

#include <string>
#include <string_view>

namespace kbit::server {

/// The model calls a custom tool as a function with one string parameter of this name.
inline constexpr const char* kCustomInputKey = "input";

/// Streams the free-form input of a custom tool out of the arguments `{"input": "..."}`. Arguments
/// of any other shape are the input themselves.
class CustomInputReader {
 public:
  /// Returns the next part of the input. A partial escape is held back until it is whole.
  std::string read(std::string_view arguments);
  /// Whether the arguments so far end before the closing quote of the input.
  bool is_cut_off() const { return stage_ == Stage::head || stage_ == Stage::string; }

 private:
  enum class Stage { head, string, verbatim, done };

  void read_head();
  std::string read_string();

  Stage stage_ = Stage::head;
  std::string held_;
};

}  // namespace kbit::server
