#include "formats/pytorch/pickle.h"

#include <cstring>
#include <map>
#include <utility>

#include "base/error.h"
#include "formats/byte_reader.h"

namespace kbit::pytorch {
namespace {

// The binary opcodes, of protocols 2 to 5, that a dictionary of tensors can need.
enum class Opcode : std::uint8_t {
  mark = '(',
  empty_tuple = ')',
  stop = '.',
  binfloat = 'G',
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binunicode = 'X',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_dict = '}',
  proto = 0x80,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  newtrue = 0x88,
  newfalse = 0x89,
  long1 = 0x8a,
  short_binunicode = 0x8c,
  stack_global = 0x93,
  memoize = 0x94,
  frame = 0x95,
};

// A tensor takes about 35 instructions, and no instruction makes more than one value.
constexpr int kMaxInstructions = 4'000'000;
constexpr std::string_view kOrderedDict = "collections.OrderedDict";
constexpr const char* kResaveCure =
    "use a safetensors copy of the model, or save only its state_dict() with torch.save";

}  // namespace

class Pickle::Machine {
 public:
  Machine(Pickle& pickle, std::string_view bytes, const AllowList& allowed)
      : pickle_(pickle), input_(bytes, "the pickle"), allowed_(allowed) {}

  const PickleValue* run() {
    for (int count = 0; count < kMaxInstructions; ++count) {
      const auto opcode = input_.read<Opcode>();
      if (opcode == Opcode::stop) {
        require(stack_.size() == 1 && marks_.empty(), "it does not end with one value");
        return stack_.back();
      }
      execute(opcode);
    }
    throw error("its pickle has more than {} instructions", kMaxInstructions)
        .cure("use a checkpoint with smaller shards, or a safetensors copy");
  }

 private:
  using Kind = PickleValue::Kind;
  using Items = std::vector<PickleValue*>;

  void execute(Opcode opcode) {
    switch (opcode) {
        // clang-format off
      case Opcode::proto:            input_.skip(1); return;
      case Opcode::frame:            input_.skip(8); return;
      case Opcode::mark:             return marks_.push_back(stack_.size());

      case Opcode::none:             return push({});
      case Opcode::newfalse:         return push_integer(0);
      case Opcode::newtrue:          return push_integer(1);
      case Opcode::binint1:          return push_integer(input_.read<std::uint8_t>());
      case Opcode::binint2:          return push_integer(input_.read<std::uint16_t>());
      case Opcode::binint:           return push_integer(input_.read<std::int32_t>());
      case Opcode::long1:            return push_integer(read_long());
      case Opcode::binfloat:         input_.skip(8); return push({.kind = Kind::real});
      case Opcode::short_binunicode: return push_string(input_.read<std::uint8_t>());
      case Opcode::binunicode:       return push_string(input_.read<std::uint32_t>());

      case Opcode::empty_tuple:      return push_items(Kind::tuple, {});
      case Opcode::tuple1:           return push_items(Kind::tuple, pop(1));
      case Opcode::tuple2:           return push_items(Kind::tuple, pop(2));
      case Opcode::tuple3:           return push_items(Kind::tuple, pop(3));
      case Opcode::tuple:            return push_items(Kind::tuple, pop_to_mark());
      case Opcode::empty_list:       return push_items(Kind::list, {});
      case Opcode::append:           return extend(Kind::list, pop(1));
      case Opcode::appends:          return extend(Kind::list, pop_to_mark());
      case Opcode::empty_dict:       return push_items(Kind::dict, {});
      case Opcode::setitem:          return extend(Kind::dict, pop(2));
      case Opcode::setitems:         return extend(Kind::dict, pop_to_mark());

      case Opcode::binput:           return remember(input_.read<std::uint8_t>());
      case Opcode::long_binput:      return remember(input_.read<std::uint32_t>());
      case Opcode::memoize:          return remember(memo_.size());
      case Opcode::binget:           return recall(input_.read<std::uint8_t>());
      case Opcode::long_binget:      return recall(input_.read<std::uint32_t>());

      case Opcode::global:           return global_from_input();
      case Opcode::stack_global:     return global_from_stack();
      case Opcode::binpersid:        return push_items(Kind::persistent_id, pop(1));
      case Opcode::reduce:           return reduce();
      case Opcode::build:            return build();
      // clang-format on
      default:
        throw error("its pickle has the opcode {:#04x}, which no dictionary of tensors needs",
                    static_cast<int>(opcode));
    }
  }

  static void require(bool condition, const char* fault) {
    if (!condition) throw error("its pickle is malformed: {}", fault);
  }

  void push(PickleValue value) {
    stack_.push_back(&pickle_.values_.emplace_back(std::move(value)));
  }
  void push_integer(std::int64_t number) { push({.kind = Kind::integer, .number = number}); }
  void push_string(size_t length) { push({.kind = Kind::string, .text = input_.take(length)}); }
  void push_items(Kind kind, Items items) { push({.kind = kind, .items = std::move(items)}); }

  /// Values below the last mark are out of reach.
  void require_values(size_t count) const {
    require(stack_.size() >= count + (marks_.empty() ? 0 : marks_.back()), "a value is missing");
  }

  PickleValue& top() {
    require_values(1);
    return *stack_.back();
  }

  Items pop(size_t count) {
    require_values(count);
    Items items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Items pop_to_mark() {
    require(!marks_.empty(), "a mark is missing");
    Items items = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void extend(Kind kind, const Items& items) {
    PickleValue& container = top();
    require(container.kind == kind, "items are added to the wrong kind of value");
    require(kind != Kind::dict || items.size() % 2 == 0, "a key has no value");
    container.items.insert(container.items.end(), items.begin(), items.end());
  }

  std::int64_t read_long() {
    const std::string_view bytes = input_.take(input_.read<std::uint8_t>());
    require(bytes.size() <= sizeof(std::int64_t), "an integer has more than 64 bits");
    const bool negative = !bytes.empty() && static_cast<std::int8_t>(bytes.back()) < 0;
    std::int64_t number = negative ? -1 : 0;
    std::memcpy(&number, bytes.data(), bytes.size());
    return number;
  }

  std::string_view read_line() {
    const size_t length = input_.rest().find('\n');
    require(length != std::string_view::npos, "a name has no end");
    return input_.take(length + 1).substr(0, length);
  }

  void remember(size_t key) { memo_[key] = &top(); }

  void recall(size_t key) {
    const auto found = memo_.find(key);
    require(found != memo_.end(), "it refers to a value that it has not made");
    stack_.push_back(found->second);
  }

  void global_from_input() {
    const std::string_view module = read_line();
    push_global(module, read_line());
  }

  void global_from_stack() {
    const Items parts = pop(2);
    require(parts[0]->kind == Kind::string && parts[1]->kind == Kind::string,
            "a name is no string");
    push_global(parts[0]->text, parts[1]->text);
  }

  void push_global(std::string_view module, std::string_view name) {
    std::string global = fmt::format("{:.100}.{:.100}", module, name);
    if (global != kOrderedDict && !allowed_(global)) {
      throw error("its pickle refers to {}, and kbit reads only plain tensors and runs no code",
                  global)
          .cure("{}", kResaveCure);
    }
    push({.kind = Kind::global, .text = pickle_.global_names_.emplace_back(std::move(global))});
  }

  void reduce() {
    Items call = pop(2);
    require(call[0]->kind == Kind::global && call[1]->kind == Kind::tuple,
            "a call lacks its function or its arguments");
    if (call[0]->text != kOrderedDict) return push_items(Kind::call, std::move(call));
    require(call[1]->items.empty(), "an OrderedDict has arguments");
    push_items(Kind::dict, {});
  }

  // The state of a state_dict is the version of each module, which says nothing about tensors.
  void build() {
    pop(1);
    require(top().kind == Kind::dict, "it sets the state of something other than a dictionary");
  }

  Pickle& pickle_;
  ByteReader input_;
  const AllowList& allowed_;
  Items stack_;
  std::vector<size_t> marks_;
  std::map<size_t, PickleValue*> memo_;
};

Pickle::Pickle(std::string_view bytes, const AllowList& allowed)
    : root_(Machine(*this, bytes, allowed).run()) {}

}  // namespace kbit::pytorch
