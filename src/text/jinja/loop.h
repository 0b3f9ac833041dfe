#pragma once

#include "text/jinja/values/iteration.h"

namespace kbit::jinja {

/// The variable `loop`. It reads ahead only when asked what lies ahead, because the condition of
/// a loop may depend on what its body has done so far.
class Loop final : public Callable {
 public:
  /// `recursion` is what `loop(items)` does. It is empty unless the loop is recursive.
  Loop(Generator& source, size_t depth, Function::Body recursion)
      : source_(&source), depth_(depth), recursion_(std::move(recursion)) {}

  /// Moves on to the next item, if there is one.
  std::optional<Value> advance();
  /// Releases the items, since this object lives until the rendering ends.
  void finish();

  std::string_view type_name() const override { return "LoopContext"; }
  std::optional<Value> attribute(std::string_view name) override;
  Value call(const Arguments& arguments) override;

 private:
  /// Whether there are at least `count` items.
  bool reaches(size_t count);
  size_t length();
  Value cycle(const Arguments& arguments) const;
  Value changed(const Arguments& arguments);

  /// The source of the items, or null once the loop has finished.
  Generator* source_;
  size_t depth_;
  Function::Body recursion_;
  Items items_;
  /// The index of the current item, counted from 1.
  size_t index_ = 0;
  Value last_seen_;
};

}  // namespace kbit::jinja
