#include "text/jinja/values/value.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/jinja/values/comparison.h"
#include "text/jinja/values/object.h"

namespace kbit::jinja {

Value::Value(Text text) : data_(String{.text = make_metered<Text>(std::move(text))}) {}

Value::Value(Sequence sequence) {
  for (const Value& item : sequence.items) contain(item);
  data_ = SequencePointer(make_metered<Sequence>(std::move(sequence)));
}

Value::Value(Dict dict) {
  for (const auto& [key, value] : dict.entries()) {
    contain(key);
    contain(value);
  }
  data_ = DictPointer(make_metered<Dict>(std::move(dict)));
}

void Value::contain(const Value& item) {
  constexpr int kMaxDepth = 256;
  if (item.depth_ == kMaxDepth) {
    throw error("lists and dicts are nested more than {} levels deep", kMaxDepth);
  }
  depth_ = std::max<std::uint16_t>(depth_, item.depth_ + 1);
}

Value Value::undefined(std::string_view reason) {
  Value value;
  value.data_ = Undefined{make_metered<Text>(reason)};
  return value;
}

Value Value::spelled(double number, std::string_view spelling) {
  Value value;
  value.data_ = Spelled{number, make_metered<Text>(spelling)};
  return value;
}

Value Value::list(Items items) {
  return Sequence{.kind = SequenceKind::list, .items = std::move(items)};
}

Value Value::tuple(Items items) {
  return Sequence{.kind = SequenceKind::tuple, .items = std::move(items)};
}

bool Value::is(SequenceKind kind) const {
  return is_sequence() && as_sequence().kind == kind;
}

Object* Value::object() const {
  Object* const* const object = std::get_if<Object*>(&data_);
  return object != nullptr ? *object : nullptr;
}

Integer Value::as_integer() const {
  if (!is_integer()) reject("an integer");
  return is_bool() ? static_cast<Integer>(std::get<bool>(data_)) : std::get<Integer>(data_);
}

std::int64_t Value::as_index() const {
  constexpr Integer kLargest = Integer{1} << 60;
  return static_cast<std::int64_t>(std::clamp(as_integer(), -kLargest, kLargest));
}

double Value::as_float() const {
  if (!is_number()) reject("a number");
  if (const auto* own = std::get_if<Spelled>(&data_)) return own->number;
  return is_float() ? std::get<double>(data_) : static_cast<double>(as_integer());
}

const Text* Value::spelling() const {
  const auto* own = std::get_if<Spelled>(&data_);
  return own != nullptr ? own->text.get() : nullptr;
}

const Text& Value::as_text() const {
  if (!is_string()) reject("a string");
  return *std::get<String>(data_).text;
}

const Sequence& Value::as_sequence() const {
  if (!is_sequence()) reject("a list");
  return *std::get<SequencePointer>(data_);
}

const Dict& Value::as_dict() const {
  if (!is_dict()) reject("a dict");
  return *std::get<DictPointer>(data_);
}

Value Value::with_markup(bool markup) const {
  Value value = *this;
  std::get<String>(value.data_).markup = markup;
  return value;
}

bool Value::truthy() const {
  if (is_number()) return as_float() != 0;
  if (is_string()) return !as_text().empty();
  if (is_sequence()) return !as_sequence().items.empty();
  if (is_dict()) return !as_dict().empty();
  return object() != nullptr;
}

std::string_view Value::type_name() const {
  constexpr std::array<std::string_view, 6> kSequenceNames = {
      "list", "tuple", "range", "dict_keys", "dict_values", "dict_items"};
  if (is_undefined()) return "Undefined";
  if (is_none()) return "NoneType";
  if (is_bool()) return "bool";
  if (is_integer()) return "int";
  if (is_float()) return "float";
  if (is_string()) return "str";
  if (is_sequence()) return kSequenceNames.at(static_cast<size_t>(as_sequence().kind));
  return is_dict() ? "dict" : std::get<Object*>(data_)->type_name();
}

void Value::require_defined() const {
  if (is_undefined()) throw error("{}", std::get<Undefined>(data_).reason->view());
}

void Value::reject(std::string_view expected) const {
  require_defined();
  throw error("expected {}, but got {}", expected, type_name());
}

const Value* Dict::find(const Value& key) const {
  const size_t position = position_of(key, hash_of(key));
  return position < size() ? &entries_[position].value : nullptr;
}

void Dict::set(Value key, Value value) {
  const size_t hash = hash_of(key);
  const size_t position = position_of(key, hash);
  if (position < size()) {
    entries_[position].value = std::move(value);
  } else {
    entries_.push_back({.key = std::move(key), .value = std::move(value)});
    index_.emplace(hash, position);
  }
}

size_t Dict::position_of(const Value& key, size_t hash) const {
  for (auto [slot, end] = index_.equal_range(hash); slot != end; ++slot) {
    if (equal(entries_[slot->second].key, key)) return slot->second;
  }
  return size();
}

}  // namespace kbit::jinja
