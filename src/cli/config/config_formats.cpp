#include "cli/config/config_formats.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/log.h"
#include "base/strings.h"
#include "cli/config/config_file.h"
#include "cli/config/tools.h"
#include "cli/config/translation.h"
#include "kbit/stored_run.h"
#include "options/commands.h"
#include "options/values.h"

namespace kbit::cli {
namespace {

/// Returns an option's value on the command line or else in the file, before the file is applied.
ConfigKey peek(const options::Reader& reader, const ConfigSection& file, std::string_view option) {
  if (const options::Given* typed = reader.given(option)) return {.values = {typed->text}};
  ConfigKey found;
  for (const ConfigKey& key : file.keys()) {
    const auto match = reader.find("--" + key.name);
    if (match && !match->negated && match->option->name == option) found = key;
  }
  return found;
}

/// Whether the command resumes a run that took kbit's defaults for a file of TRL's.
bool resumes_with_own_defaults(const options::Reader& reader, const ConfigSection& file) {
  const ConfigKey resume = peek(reader, file, "resume-from-checkpoint");
  if (!resume.is_on()) return false;
  const ConfigKey place = resume.is("true") ? peek(reader, file, "output-dir") : resume;
  return place.is_set() &&
         predates_trl_defaults(place.text(), peek(reader, file, "overwrite").is_on());
}

/// Returns null for a file of kbit's own.
const Tool* tool_of(const options::Reader& reader, const ConfigSection& file) {
  const options::Given* format = reader.given("config-format");
  const std::string name =
      format != nullptr ? options::read_choice(*format, options::kConfigFormats) : "auto";
  // TRL comes last, since LLaMA-Factory has its name for the model too.
  for (const Tool* tool : std::array{&keys::kAxolotl, &keys::kLlamaFactory, &keys::kTrl}) {
    if (name == ascii_lower(tool->name)) return tool;
    if (name != "auto" || !tool->recognizes(file)) continue;
    return tool == &keys::kTrl && resumes_with_own_defaults(reader, file) ? nullptr : tool;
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
  const Tool* tool = tool_of(reader, file);
  if (tool != nullptr) file.drop_repeated_keys();
  // kbit's own files have TRL's keys, but not its defaults.
  return Translation(reader, command, file, tool)
      .run((tool != nullptr ? *tool : keys::kTrl).rules());
}

}  // namespace kbit::cli
