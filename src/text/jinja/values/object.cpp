#include "text/jinja/values/object.h"

#include "base/error.h"
#include "text/jinja/values/printing.h"

namespace kbit::jinja {

Namespace::Namespace(const Dict& attributes) {
  for (const auto& [name, value] : attributes.entries()) set(name, value);
}

std::optional<Value> Namespace::attribute(std::string_view name) {
  const Value* const value = attributes_.find(name);
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

void Namespace::print(Text& out) const {
  out.append("<Namespace ");
  append_repr(out, attributes_);
  out.append(">");
}

void Namespace::set(const Value& name, Value value) {
  if (name.is_string() && name.as_view().starts_with('_')) {
    throw error("the attribute {} of a namespace starts with an underscore", describe(name))
        .cure("rename it");
  }
  attributes_.set(name, std::move(value));
}

}  // namespace kbit::jinja
