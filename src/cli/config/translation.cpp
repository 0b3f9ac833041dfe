#include "cli/config/translation.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <ranges>
#include <utility>

#include <fmt/ranges.h>

#include "base/strings.h"
#include "cli/help.h"

namespace kbit::cli {
namespace {

using options::Source;

/// One of the names of a rule.
struct KeyPattern {
  std::string_view name;
  std::optional<std::string_view> default_value;

  bool matches(std::string_view key) const {
    return name.ends_with('*') ? key.starts_with(name.substr(0, name.size() - 1)) : key == name;
  }
};

std::vector<KeyPattern> patterns_of(const KeyRule& rule) {
  std::vector<KeyPattern> patterns;
  for (const auto part : std::views::split(rule.names, ' ')) {
    const std::string_view word(part.begin(), part.end());
    const size_t equals = word.find('=');
    patterns.push_back({word.substr(0, equals)});
    if (equals != std::string_view::npos) patterns.back().default_value = word.substr(equals + 1);
  }
  return patterns;
}

/// Returns false if no rule names the key.
bool apply_rule(Translation& t, const ConfigKey& key, const KeyRules& rules) {
  for (const KeyRule& rule : rules) {
    for (const KeyPattern& pattern : patterns_of(rule)) {
      if (!pattern.matches(key.name)) continue;
      const bool is_default = pattern.default_value && key.is(*pattern.default_value);
      if (key.is_set() && !is_default) rule.action(t, key);
      return true;
    }
  }
  return false;
}

/// The action of a key that kbit cannot honour. It has a type of its own so that hints can skip it.
struct KeyRefusal {
  std::string why;
  std::string_view cure;
  bool may_be_off;

  void operator()(Translation& t, const ConfigKey& key) const {
    if (key.is_on() || !may_be_off) t.refuse(key, why, cure);
  }
};

/// Whether two names differ in one place, by at most two letters.
bool is_typo_of(std::string_view typed, std::string_view name) {
  const size_t same = std::ranges::mismatch(typed, name).in1 - typed.begin();
  typed.remove_prefix(same);
  name.remove_prefix(same);
  while (!typed.empty() && name.ends_with(typed.back())) {
    typed.remove_suffix(1);
    name.remove_suffix(1);
  }
  return typed.size() <= 2 && name.size() <= 2;
}

/// Pairs of options that say the same thing in two ways.
constexpr std::array<std::array<std::string_view, 2>, 3> kAlternatives{
    {{"warmup-steps", "warmup-ratio"}, {"data", "datasets"}, {"eval-data", "eval-fraction"}}};

/// The variables that a file may set. Others could make kbit run a program, or send a token to
/// another host.
constexpr std::array<std::string_view, 9> kHarmlessVariables{"CUDA_VISIBLE_DEVICES",
                                                             "MLFLOW_EXPERIMENT_NAME",
                                                             "TOKENIZERS_PARALLELISM",
                                                             "WANDB_ENTITY",
                                                             "WANDB_MODE",
                                                             "WANDB_NAME",
                                                             "WANDB_PROJECT",
                                                             "WANDB_RUN_ID",
                                                             "WANDB_TAGS"};

}  // namespace

Translation::Translation(options::Reader& reader, std::string_view command,
                         const ConfigSection& file, const Tool* tool)
    : reader_(reader), command_(command), file_(file), tool_(tool), report_{.file = file.file()} {}

ConfigReport Translation::run(const KeyRules& rules) {
  if (tool_ != nullptr && tool_->start != nullptr) attempt([&] { tool_->start(*this); });
  apply(file_, rules, [&](Translation&, const ConfigKey& key) {
    if (reader_.find("--" + key.name)) return pass(key);
    // A key without a value asks for nothing, whichever release of the tool has it.
    if (tool_ == nullptr || key.is_set()) refuse_unknown(key, rules, /*may_be_option=*/true);
  });
  if (tool_ != nullptr) {
    attempt([&] { tool_->finish(*this); });
    std::string note = fmt::format("{} is read as a config of {}", report_.file, tool_->name);
    if (!defaults_.empty())
      note += fmt::format(", whose defaults add {}", fmt::join(defaults_, " "));
    report_.notes.push_back(std::move(note));
  }
  if (!ignored_.empty()) {
    report_.notes.push_back(fmt::format("{} in {} {} no effect here", fmt::join(ignored_, ", "),
                                        report_.file, ignored_.size() == 1 ? "has" : "have"));
  }
  return std::move(report_);
}

bool Translation::has(std::string_view option) const {
  return reader_.given(option) != nullptr;
}

bool Translation::is_typed(std::string_view option) const {
  const auto is_on_command_line = [&](std::string_view name) {
    if (!reader_.find(fmt::format("--{}", name))) return false;
    const options::Given* given = reader_.given(name);
    return given != nullptr && given->source == Source::command_line;
  };
  return is_on_command_line(option) || std::ranges::any_of(kAlternatives, [&](const auto& pair) {
           return std::ranges::count(pair, option) > 0 &&
                  std::ranges::any_of(pair, is_on_command_line);
         });
}

std::string Translation::value(std::string_view option, std::string_view fallback) const {
  const options::Given* given = reader_.given(option);
  return given != nullptr ? given->text : std::string(fallback);
}

std::string Translation::method() const {
  return ascii_lower(value("method", file_["method"].text("sft")));
}

void Translation::apply(const ConfigSection& section, const KeyRules& rules) {
  apply(section, rules, [&](Translation&, const ConfigKey& key) {
    if (key.is_set()) refuse_unknown(key, rules, /*may_be_option=*/false);
  });
}

void Translation::apply(const ConfigSection& section, const KeyRules& rules,
                        const KeyAction& otherwise) {
  for (const ConfigKey& key : section.keys()) {
    attempt([&] {
      if (!apply_rule(*this, key, rules)) otherwise(*this, key);
    });
  }
}

void Translation::attempt(const std::function<void()>& step) {
  try {
    step();
  } catch (const options::UsageError& mistake) {
    report_.mistakes.push_back(mistake);
  }
}

void Translation::set(std::string_view option, const ConfigKey& from, const std::string& text) {
  set_all(option, from, {text});
}

void Translation::set_all(std::string_view option, const ConfigKey& from,
                          const std::vector<std::string>& values) {
  const auto match = reader_.find(fmt::format("--{}", option));
  KBIT_CHECK(match.has_value());
  if (is_typed(match->option->name)) return;
  reader_.assign_entry(*match, from.name, values,
                       {.name = from.origin(), .source = Source::config_file});
}

void Translation::set_default(std::string_view option, const std::string& text) {
  const auto match = reader_.find(fmt::format("--{}", option));
  KBIT_CHECK(match.has_value() && tool_ != nullptr);
  if (has(option) || is_typed(option)) return;
  const std::string name = fmt::format("{}'s default for --{}", tool_->name, option);
  reader_.assign(*match, {name, text, Source::config_file});
  defaults_.push_back(fmt::format("--{} {}", option, text));
}

void Translation::default_to_unquantized() {
  for (const char* option : {"quant", "quantization", "quantization-config", "quant-block-size",
                             "quant-search", "quantize-head", "int8-threshold", "load-format"}) {
    if (has(option)) return;
  }
  if (value("load-in-8bit") != "true" && value("double-quant") != "true")
    set_default("load-in-4bit", "false");
}

void Translation::set_variable(const std::string& name, const ConfigKey& from) {
  if (std::ranges::count(kHarmlessVariables, name) > 0) {
    setenv(name.c_str(), from.text().c_str(), /*overwrite=*/0);
  } else if (std::getenv(name.c_str()) == nullptr) {
    report_.mistakes.emplace_back(
        fmt::format("{} sets {}, which kbit does not let a config file do", from.origin(), name),
        "set that variable in the shell");
  }
}

void Translation::pass(const ConfigKey& key) {
  const auto match = reader_.find("--" + key.name);
  KBIT_CHECK(match.has_value());
  const options::Option& option = *match->option;
  if (option.name == "config") {
    throw options::UsageError(key.file + " names another config file",
                              "put all the options in one file");
  }
  if (option.value.support == options::Support::ignored) return ignore(key);
  if (tool_ != nullptr && !key.is_set()) return set_all(key.name, key, {});
  set_all(key.name, key, key.values);
}

void Translation::ignore(const ConfigKey& key) {
  if (key.is_on()) ignored_.push_back(key.place);
}

void Translation::refuse(const ConfigKey& key, std::string_view why, std::string_view cure) {
  report_.mistakes.emplace_back(fmt::format("{} {}", key.describe(), why), std::string(cure));
}

void Translation::warn(std::string difference) {
  if (std::ranges::count(report_.warnings, difference) == 0)
    report_.warnings.push_back(std::move(difference));
}

void Translation::refuse_unknown(const ConfigKey& key, const KeyRules& rules, bool may_be_option) {
  if (tool_ == nullptr && may_be_option) {
    report_.mistakes.push_back(
        unknown_option(key.origin(), reader_.suggest("--" + key.name), command_));
    return;
  }
  // A tool has hundreds of keys that kbit has never heard of, so only a slip of the pen gets a
  // hint, and only towards a key that kbit reads.
  std::vector<std::string> known;
  for (const KeyRule& rule : rules) {
    if (rule.action.target<KeyRefusal>() != nullptr) continue;
    for (const KeyPattern& pattern : patterns_of(rule)) {
      if (!pattern.name.ends_with('*')) known.emplace_back(pattern.name);
    }
  }
  for (const options::Option* option : reader_.rows()) {
    if (may_be_option && option->value.support == options::Support::supported)
      known.push_back(replace_all(option->name, "-", "_"));
  }
  std::erase_if(known, [&](const std::string& name) { return !is_typo_of(key.name, name); });
  const auto meant = nearest(key.name, known);
  report_.mistakes.emplace_back(fmt::format("unknown key {}", key.origin()),
                                meant ? fmt::format("did you mean {}?", *meant) : "leave it out");
}

namespace keys {

KeyAction option(std::string_view name) {
  return [name](Translation& t, const ConfigKey& key) { t.set_all(name, key, key.values); };
}

KeyAction sets(std::string_view name, std::string_view value) {
  return [name, value](Translation& t, const ConfigKey& key) {
    if (key.is_on()) t.set(name, key, std::string(value));
  };
}

void same_name(Translation& t, const ConfigKey& key) {
  t.pass(key);
}

void ignored(Translation& t, const ConfigKey& key) {
  t.ignore(key);
}

void read_elsewhere(Translation& /*t*/, const ConfigKey& /*key*/) {}

KeyAction lacks(std::string_view feature, std::string_view cure) {
  return KeyRefusal{fmt::format("asks for {}, which kbit lacks", feature), cure, true};
}

KeyAction always(std::string_view behaviour) {
  return KeyRefusal{fmt::format("is not supported, since kbit always {}", behaviour),
                    "leave it out", false};
}

KeyAction differs(std::string_view how) {
  return [how](Translation& t, const ConfigKey& key) {
    if (key.is_on()) t.warn(fmt::format("{} is not applied: {}", key.origin(), how));
  };
}

KeyAction variable(std::string_view name) {
  return [name](Translation& t, const ConfigKey& key) { t.set_variable(std::string(name), key); };
}

}  // namespace keys

KeyRules joined(std::initializer_list<KeyRules> tables) {
  KeyRules all;
  for (const KeyRules& table : tables) all.insert(all.end(), table.begin(), table.end());
  return all;
}

}  // namespace kbit::cli
