// The template engine's string: valid UTF-8 with taint marks that track where each byte came from.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "text/jinja/sandbox.h"

namespace kbit::jinja {

struct Mark {
  bool untrusted = false;

  bool operator==(const Mark&) const = default;
};

/// A code point and its bytes.
struct Character {
  char32_t code;
  size_t begin;
  size_t end;
};

Character character_at(std::string_view text, size_t begin);
Character character_before(std::string_view text, size_t end);
size_t count_characters(std::string_view text);
std::string encode(char32_t code);

/// Offsets count bytes, and lie between characters.
class Text {
 public:
  struct Run {
    size_t begin;
    size_t end;
    Mark mark;
  };

  Text() = default;
  explicit Text(std::string_view bytes, Mark mark = {}) { append(bytes, mark); }

  std::string_view view() const { return bytes_; }
  bool empty() const { return bytes_.empty(); }
  size_t size() const { return bytes_.size(); }
  /// The number of code points.
  size_t length() const { return length_; }
  /// Where the code point number `index` begins; `size()` for any beyond the last.
  size_t offset_of(size_t index) const;

  /// Returns the marked ranges, in order.
  std::span<const Run> runs() const { return runs_; }
  Mark mark_at(size_t offset) const;
  /// The mark for text that derives from all of this: untrusted if any part is.
  Mark overall_mark() const;

  Text& append(std::string_view bytes, Mark mark = {});
  Text& append(const Text& other) { return append(other, 0, other.size()); }
  Text& append(const Text& other, size_t begin, size_t end);
  Text slice(size_t begin, size_t end) const;

  /// Appends `other`, less the characters for which `replacement(character)` gives a string.
  /// That string takes the character's place, and its mark.
  template <class Replacement>
  Text& append_rewritten(const Text& other, const Replacement& replacement) {
    size_t copied = 0;
    for (size_t offset = 0; offset < other.size();) {
      const Character character = character_at(other.view(), offset);
      offset = character.end;
      if (const std::optional<std::string> bytes = replacement(character)) {
        append(other, copied, character.begin).append(*bytes, other.mark_at(character.begin));
        copied = offset;
      }
    }
    return append(other, copied, other.size());
  }

 private:
  void add_bytes(std::string_view bytes, size_t length);
  void add_run(const Run& run);
  std::span<const Run> runs_from(size_t offset) const;

  std::basic_string<char, std::char_traits<char>, Metered<char>> bytes_;
  MeteredVector<Run> runs_;
  size_t length_ = 0;
};

}  // namespace kbit::jinja
