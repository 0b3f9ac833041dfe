#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/grammar/grammar.h"

namespace kbit::grammar {

/// Follows the `marks` of a text, and notices an item that repeats an earlier one. It compares
/// texts, so the grammar must give each value only one spelling there.
///
/// It serves a depth-first search: a step from a position invalidates the positions that were
/// reached from that one before, and no others.
class DistinctItems {
 public:
  struct Position {
    /// Whether some array or object with distinct items is open.
    bool is_inside() const { return frame >= 0; }

    std::int32_t text_size = 0;
    std::int32_t frame_count = 0;
    /// The innermost open array or object.
    std::int32_t frame = -1;
    /// Whether an unfinished item, at any level, is a prefix of an earlier one.
    bool may_repeat = false;
  };

  /// Moves `position` past `byte`. Returns false if that ends an item that is a repetition.
  bool step(Position& position, std::uint8_t byte, Marks found);

 private:
  /// An array or object at one point of the text. Frames never change, so positions share them.
  struct Frame {
    std::int32_t outer = -1;
    /// The frame at the end of the previous item.
    std::int32_t previous = -1;
    /// The offsets of the item in `text_`, or -1 while it has not started or ended.
    std::int32_t begin = -1;
    std::int32_t end = -1;
  };

  std::int32_t add(const Frame& frame);
  /// Whether an earlier item starts with the current item of `frame`, or with `is_whole` equals it.
  bool matches_earlier(const Frame& frame, bool is_whole) const;

  std::string text_;
  std::vector<Frame> frames_;
};

}  // namespace kbit::grammar
