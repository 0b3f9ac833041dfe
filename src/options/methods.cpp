#include "options/methods.h"

#include <algorithm>
#include <string>
#include <vector>

#include <fmt/ranges.h>

#include "base/message.h"
#include "base/strings.h"
#include "options/reader.h"
#include "options/tables.h"
#include "options/values.h"

namespace kbit::options {

void require_options_of(std::string_view method, TrainOptions options) {
  TrainOptions defaults;
  const Reader initial(table_of(defaults));
  const Reader current(table_of(options));
  std::vector<std::string> foreign;
  for (size_t i = 0; i < current.rows().size(); ++i) {
    const Option& option = *current.rows()[i];
    if (option.traits.methods.empty() || option.value.show() == initial.rows()[i]->value.show())
      continue;
    const std::vector<std::string> owners =
        split_choices(replace_all(option.traits.methods, " ", "|"));
    if (std::ranges::count(owners, method) != 0) continue;
    foreign.push_back(fmt::format("{} is for {}", spell_options(("--" + option.name).c_str()),
                                  fmt::join(owners, ", ")));
  }
  if (foreign.empty()) return;
  throw UsageError(format_message("--method is {}, but {}", method, fmt::join(foreign, "; ")),
                   spell_options("choose that --method, or leave the option out"));
}

}  // namespace kbit::options
