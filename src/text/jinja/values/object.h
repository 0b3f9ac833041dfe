// Values with an identity and behaviour of their own. Sandbox::make creates them.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <utility>

#include "text/jinja/values/value.h"

namespace kbit::jinja {

class Object {
 public:
  Object() = default;
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;

  virtual std::string_view type_name() const = 0;
  virtual std::optional<Value> attribute(std::string_view /*name*/) { return std::nullopt; }
  virtual void print(Text& out) const { out.append("<").append(type_name()).append(">"); }
};

class Callable : public Object {
 public:
  virtual Value call(const Arguments& arguments) = 0;
};

/// A global function, or a method that is bound to its value.
class Function final : public Callable {
 public:
  using Body = std::function<Value(const Arguments&)>;

  explicit Function(Body body) : body_(std::move(body)) {}

  std::string_view type_name() const override { return "function"; }
  Value call(const Arguments& arguments) override { return body_(arguments); }

 private:
  Body body_;
};

/// Jinja's `namespace()`, the only value that a template can mutate and so carry out of a loop.
class Namespace final : public Object {
 public:
  explicit Namespace(const Dict& attributes);

  std::string_view type_name() const override { return "Namespace"; }
  std::optional<Value> attribute(std::string_view name) override;
  void print(Text& out) const override;
  void set(const Value& name, Value value);

 private:
  Dict attributes_;
};

}  // namespace kbit::jinja
