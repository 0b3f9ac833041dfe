#include "text/jinja/loop.h"

#include "base/error.h"
#include "text/jinja/values/comparison.h"

namespace kbit::jinja {

std::optional<Value> Loop::advance() {
  if (!reaches(index_ + 1)) return std::nullopt;
  return items_[index_++];
}

void Loop::finish() {
  std::exchange(source_, nullptr)->close();
  items_ = Items();
}

bool Loop::reaches(size_t count) {
  while (items_.size() < count) {
    std::optional<Value> item = source_->next();
    if (!item) return false;
    items_.push_back(std::move(*item));
  }
  return true;
}

size_t Loop::length() {
  while (reaches(items_.size() + 1)) {
  }
  return items_.size();
}

std::optional<Value> Loop::attribute(std::string_view name) {
  if (name == "index") return index_;
  if (name == "index0") return index_ - 1;
  if (name == "first") return index_ == 1;
  if (name == "depth") return depth_ + 1;
  if (name == "depth0") return depth_;
  if (name == "cycle") return Sandbox::make<Function>(std::bind_front(&Loop::cycle, this));
  if (name == "changed") return Sandbox::make<Function>(std::bind_front(&Loop::changed, this));
  if (source_ == nullptr) throw error("using loop.{} after its loop is not supported", name);
  if (name == "last") return !reaches(index_ + 1);
  if (name == "length") return length();
  if (name == "revindex") return length() - index_ + 1;
  if (name == "revindex0") return length() - index_;
  if (name == "previtem") {
    return index_ > 1 ? items_[index_ - 2] : Value::undefined("there is no previous item");
  }
  if (name == "nextitem") {
    return reaches(index_ + 1) ? items_[index_] : Value::undefined("there is no next item");
  }
  return std::nullopt;
}

Value Loop::call(const Arguments& arguments) {
  if (!recursion_) throw error("this loop cannot be called").cure("mark it as 'recursive'");
  return recursion_(arguments);
}

Value Loop::cycle(const Arguments& arguments) const {
  if (arguments.positional.empty()) throw error("loop.cycle needs items to go through");
  return arguments[(index_ - 1) % arguments.positional.size()];
}

Value Loop::changed(const Arguments& arguments) {
  const Value seen = Value::tuple(arguments.positional);
  return !equal(std::exchange(last_seen_, seen), seen);
}

}  // namespace kbit::jinja
