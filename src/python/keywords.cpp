#include "python/keywords.h"

#include <algorithm>
#include <string>
#include <vector>

#include "base/strings.h"

namespace kbit::python {
namespace {

const options::Option& option_of_keyword(const options::Reader& reader, const std::string& name) {
  std::vector<std::string> known;
  for (const options::Option* option : reader.rows()) {
    const std::vector<std::string> names = option->keywords();
    if (std::ranges::count(names, name) > 0) return *option;
    known.insert(known.end(), names.begin(), names.end());
  }
  const std::optional<std::string> suggestion = nearest(name, known);
  throw options::UnknownOption(fmt::format("unknown keyword '{}'", name),
                               suggestion ? fmt::format("did you mean {}?", *suggestion)
                                          : "the classes in kbit.options list the keywords");
}

}  // namespace

void read_keywords(options::Reader& reader, const nb::dict& keywords) {
  for (const auto [key, texts] : keywords) {
    const auto name = nb::cast<std::string>(key);
    const auto values = nb::cast<std::vector<std::string>>(texts);
    const options::Option& option = option_of_keyword(reader, name);
    // Where 0 or "" is how a field says "unset", a caller may pass that too.
    if (values.size() == 1 && (values[0].empty() || values[0] == "0") &&
        option.value.type != options::Type::path_or_flag &&
        (!is_list(option.value.type) || option.value.type == options::Type::names) &&
        values[0] == option.value.show()) {
      continue;
    }
    reader.assign_entry({&option}, name, values,
                        {.name = name, .source = options::Source::keyword});
  }
  reader.store();
  for (const auto& [option, given] : reader.unmet_needs()) {
    throw error("{} has no effect without {}", given.name,
                replace_all(option->traits.needs, "-", "_"))
        .cure("give both, or neither");
  }
}

nb::dict keyword_types() {
  nb::dict classes;
  for (const auto& [name, table] : options::python_tables()) {
    nb::dict types;
    for (const options::Group& group : table) {
      for (const options::Option& option : group.rows) {
        const bool is_ours = option.value.support == options::Support::supported;
        for (const std::string& keyword : option.keywords())
          types[keyword.c_str()] = is_ours ? name_of(option.value.type) : "other";
      }
    }
    classes[nb::cast(name)] = types;
  }
  return classes;
}

}  // namespace kbit::python
