#include "engine/grammar/distinct_items.h"

#include <string_view>

namespace kbit::grammar {

std::int32_t DistinctItems::add(const Frame& frame) {
  frames_.push_back(frame);
  return static_cast<std::int32_t>(frames_.size() - 1);
}

bool DistinctItems::matches_earlier(const Frame& frame, bool is_whole) const {
  if (frame.begin < 0) return false;
  const std::string_view text = text_;
  const std::string_view item = text.substr(frame.begin);
  for (std::int32_t at = frame.previous; at >= 0; at = frames_[at].previous) {
    const Frame& done = frames_[at];
    const std::string_view earlier = text.substr(done.begin, done.end - done.begin);
    if (is_whole ? earlier == item : earlier.starts_with(item)) return true;
  }
  return false;
}

bool DistinctItems::step(Position& position, std::uint8_t byte, Marks found) {
  if ((found & marks::kBlank) != 0) return true;
  text_.resize(position.text_size);
  frames_.resize(position.frame_count);
  std::int32_t at = position.frame;
  if ((found & marks::kEndsItem) != 0 && at >= 0 && frames_[at].begin >= 0) {
    Frame ended = frames_[at];
    if (matches_earlier(ended, true)) return false;
    ended.end = position.text_size;
    at = add({.outer = ended.outer, .previous = add(ended)});
  }
  text_ += static_cast<char>(byte);
  ++position.text_size;
  if ((found & marks::kCloses) != 0 && at >= 0) at = frames_[at].outer;
  if ((found & marks::kOpens) != 0) at = add({.outer = at});
  if ((found & marks::kStartsItem) != 0 && at >= 0)
    at = add({frames_[at].outer, frames_[at].previous, position.text_size});
  position.frame = at;
  position.frame_count = static_cast<std::int32_t>(frames_.size());

  // Items that differ from all earlier ones stay so until another starts.
  if (!position.may_repeat && (found & marks::kStartsItem) == 0) return true;
  position.may_repeat = false;
  for (; at >= 0 && !position.may_repeat; at = frames_[at].outer)
    position.may_repeat = matches_earlier(frames_[at], false);
  return true;
}

}  // namespace kbit::grammar
