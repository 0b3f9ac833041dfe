#include "cli/config/config_formats.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/log.h"
#include "base/strings.h"
#include "cli/config/config_file.h"
#include "cli/config/tools.h"
#include "cli/config/translation.h"
#include "options/commands.h"
#include "options/values.h"

namespace kbit::cli {
namespace {

/// Returns null for a file of kbit's own.
const Tool* tool_of(const ConfigSection& file, const options::Given* format) {
  const std::string name =
      format != nullptr ? options::read_choice(*format, options::kConfigFormats) : "auto";
  // TRL comes last, since LLaMA-Factory has its name for the model too.
  for (const Tool* tool : std::array{&keys::kAxolotl, &keys::kLlamaFactory, &keys::kTrl}) {
    if (name == "auto" ? tool->recognizes(file) : name == ascii_lower(tool->name)) return tool;
  }
  return nullptr;
}

}  // namespace

void ConfigReport::throw_mistakes() const {
  if (mistakes.empty()) return;
  if (mistakes.size() == 1) throw options::UsageError(mistakes.front());
  std::string list = fmt::format("kbit cannot honour {} keys of {}:", mistakes.size(), file);
  for (const options::UsageError& mistake : mistakes)
    list += "\n  " + replace_all(mistake.what(), " in " + file, "");
  throw options::UsageError(list);
}

void ConfigReport::log() const {
  for (const std::string& note : notes) log::info("note: {}", note);
  for (const std::string& warning : warnings) log::warning("{}", warning);
}

ConfigReport read_config(options::Reader& reader, std::string_view command) {
  const options::Given* config = reader.given("config");
  if (config == nullptr) return {};
  ConfigSection file = ConfigSection::read(config->text);
  const auto format_option = reader.find("--config-format");
  if (!format_option) return Translation(reader, command, file, nullptr).run({});

  if (const ConfigKey format = file["config_format"]; format.is_set())
    reader.assign(*format_option, {format.origin(), format.text(), options::Source::config_file});
  const Tool* tool = tool_of(file, reader.given("config-format"));
  if (tool != nullptr) file.drop_repeated_keys();
  // kbit's own files have TRL's keys, but not its defaults.
  return Translation(reader, command, file, tool)
      .run((tool != nullptr ? *tool : keys::kTrl).rules());
}

}  // namespace kbit::cli
