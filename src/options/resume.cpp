#include "options/resume.h"

#include "options/reader.h"
#include "options/tables.h"

namespace kbit::options {

std::vector<std::pair<std::string, std::string>> recorded_options(TrainOptions options,
                                                                  bool is_new_adapter) {
  TrainOptions defaults;
  const Reader initial(table_of(defaults));
  const Reader current(table_of(options));
  const Reader lora(Table{lora_group(defaults)});
  std::vector<std::pair<std::string, std::string>> recorded;
  for (size_t i = 0; i < current.rows().size(); ++i) {
    const Option& option = *current.rows()[i];
    if (!is_new_adapter && lora.find("--" + option.name)) continue;
    const std::string value = option.value.show();
    if (option.traits.resume == Resume::always_recorded ||
        (option.traits.resume == Resume::must_match && value != initial.rows()[i]->value.show())) {
      recorded.emplace_back(option.keywords().front(), value);
    }
  }
  return recorded;
}

}  // namespace kbit::options
