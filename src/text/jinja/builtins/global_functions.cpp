// The functions that every template can call: Jinja's, and two of transformers'.
#include <array>
#include <ctime>

#include "base/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/iteration.h"
#include "text/jinja/values/numbers.h"
#include "text/jinja/values/printing.h"

namespace kbit::jinja {
namespace {

class Cycler final : public Object {
 public:
  explicit Cycler(Items items) : items_(std::move(items)) {}

  std::string_view type_name() const override { return "Cycler"; }

  std::optional<Value> attribute(std::string_view name) override {
    if (name == "current") return items_[position_];
    if (name != "next" && name != "reset") return std::nullopt;
    return Sandbox::make<Function>([this, resets = name == "reset"](const Arguments& arguments) {
      bind_arguments(resets ? "reset" : "next", "", arguments);
      const size_t old = std::exchange(position_, resets ? 0 : (position_ + 1) % items_.size());
      return resets ? Value() : items_[old];
    });
  }

 private:
  Items items_;
  size_t position_ = 0;
};

Value cycler_function(const Value& /*self*/, const Arguments& args) {
  if (args.positional.empty() || !args.keywords.empty()) {
    throw error("cycler takes one or more items, without names");
  }
  return Sandbox::make<Cycler>(args.positional);
}

Value dict_function(const Value& /*self*/, const Arguments& args) {
  if (args.positional.size() > 1) throw error("only one argument can be without a name");
  Dict dict;
  if (!args.positional.empty() && args[0].is_dict()) {
    dict = args[0].as_dict();
  } else if (!args.positional.empty()) {
    args[0].require_defined();
    for (const Value& entry : items_of(args[0])) {
      const auto [key, value] = pair_of(entry);
      dict.set(key, value);
    }
  }
  for (const auto& [key, value] : args.keywords.entries()) dict.set(key, value);
  return dict;
}

Value joiner_function(const Value& /*self*/, const Arguments& args) {
  const Value separator = args[0].is_none() ? Value(Text(", ")) : args[0];
  return Sandbox::make<Function>([separator, used = false](const Arguments& arguments) mutable {
    bind_arguments("joiner", "", arguments);
    return std::exchange(used, true) ? separator : Value(Text());
  });
}

Value namespace_function(const Value& self, const Arguments& args) {
  return Sandbox::make<Namespace>(dict_function(self, args).as_dict());
}

Value raise_exception_function(const Value& /*self*/, const Arguments& args) {
  std::string cause(to_str(args[0]).as_view());
  // A whole sentence is quoted, since the cure follows it after a semicolon.
  if (cause.ends_with('.') || cause.ends_with('!') || cause.ends_with('?'))
    cause = '"' + cause + '"';
  throw error("{}", cause).cure("give the template messages that it accepts");
}

Value range_function(const Value& /*self*/, const Arguments& args) {
  // The limit of Jinja's sandbox.
  constexpr size_t kMaxItems = 100'000;
  const bool has_start = !args[1].is_none();
  const Integer stop = args[has_start ? 1 : 0].as_integer();
  const Integer step = args[2].as_integer();
  if (step == 0) throw error("the step of a range is zero");
  Items items;
  for (Integer number = has_start ? args[0].as_integer() : 0;
       step > 0 ? number < stop : number > stop; number = checked_add(number, step)) {
    if (items.size() == kMaxItems) throw error("a range has more than {} items", kMaxItems);
    items.emplace_back(number);
  }
  return Sequence{.kind = SequenceKind::range, .items = std::move(items)};
}

Value strftime_now_function(const Value& /*self*/, const Arguments& args) {
  const Text& format = args[0].as_text();
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  std::tm local{};
  localtime_r(&now.tv_sec, &local);

  Text out;
  const std::string_view bytes = format.view();
  size_t offset = 0;
  for (size_t at = 0; (at = bytes.find('%', offset)) != std::string_view::npos;) {
    const size_t letter = bytes.find_first_not_of("-_^#0123456789", at + 1);
    if (letter == std::string_view::npos) break;
    out.append(format, offset, at);
    offset = character_at(bytes, letter).end;
    const std::string field(bytes.substr(at, offset - at));
    // Python has microseconds, and its now() has no zone.
    if (field == "%f") {
      out.append(fmt::format("{:06}", now.tv_nsec / 1000), format.mark_at(at));
    } else if (field != "%z" && field != "%Z") {
      std::array<char, 256> buffer{};
      const size_t size = std::strftime(buffer.data(), buffer.size(), field.c_str(), &local);
      if (size == 0) throw error("the time format {} is not supported", describe(Text(field)));
      out.append({buffer.data(), size}, format.slice(at, offset).overall_mark());
    }
  }
  out.append(format, offset, format.size());
  return out;
}

constexpr auto kGlobalFunctions = std::to_array<Builtin>({
    {"cycler", "*", cycler_function},
    {"dict", "*", dict_function},
    {"joiner", "sep=none", joiner_function},
    {"namespace", "*", namespace_function},
    {"raise_exception", "message", raise_exception_function},
    {"range", "start_or_stop, stop=none, step=1", range_function},
    {"strftime_now", "format", strftime_now_function},
});

}  // namespace

std::span<const Builtin> global_functions() {
  return kGlobalFunctions;
}

}  // namespace kbit::jinja
