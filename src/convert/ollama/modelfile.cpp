#include "convert/ollama/modelfile.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/error.h"
#include "base/log.h"
#include "base/utf8.h"
#include "convert/ollama/go_code.h"
#include "convert/ollama/go_template.h"

namespace kbit::ollama {
namespace {

/// A Modelfile has no escapes, and its reader drops control characters.
std::optional<std::string> modelfile_value(const std::string& text) {
  const auto is_control = [](unsigned char c) { return (c < ' ' && c != '\n') || c == 0x7F; };
  if (text.find(R"(""")") != std::string::npos || std::ranges::any_of(text, is_control) ||
      utf8::find_invalid(text) != std::string::npos) {
    return {};
  }
  const bool is_simple = text.find_first_of("\"\n") == std::string::npos;
  return fmt::format("{0}{1}{0}", is_simple ? "\"" : R"(""")", text);
}

std::string template_for(const std::optional<text::ChatFormat>& chat,
                         const std::string& start_token) {
  const std::optional<ChatOutline> outline = chat ? ChatOutline::of(*chat) : std::nullopt;
  if (!outline) {
    if (chat) log::warning("the chat template has no form for Ollama, which will get raw prompts");
    return "{{ .Prompt }}";
  }
  for (const std::string& warning : outline->warnings) log::warning("{}", warning);
  return fmt::format("\n{}", go_template(*outline, start_token));
}

}  // namespace

void Modelfile::check_name(const std::string& file) {
  if (modelfile_value(file) && file.find('\n') == std::string::npos) return;
  throw error("a Modelfile cannot name the file {}", go_quoted(file))
      .cure("choose a name without control characters or triple quotes");
}

std::string Modelfile::text() const {
  std::string text = fmt::format("FROM {}\n", *modelfile_value("./" + model));
  if (!adapter.empty()) text += fmt::format("ADAPTER {}\n", *modelfile_value("./" + adapter));
  text += "\n";
  for (const std::string& string : stop) {
    if (const std::optional<std::string> value = modelfile_value(string)) {
      text += fmt::format("PARAMETER stop {}\n", *value);
    } else {
      log::warning("a Modelfile cannot hold the stop string {}", go_quoted(string));
    }
  }
  // Ollama has defaults of its own for all of these, such as a penalty of 1.1.
  text += fmt::format(
      "PARAMETER temperature {}\nPARAMETER top_k {}\nPARAMETER top_p {}\nPARAMETER min_p {}\n"
      "PARAMETER repeat_penalty {}\n",
      sampling.temperature, std::max(0, sampling.top_k), sampling.top_p, sampling.min_p,
      sampling.repetition_penalty);
  if (sampling.repetition_penalty != 1)
    text += fmt::format("PARAMETER repeat_last_n {}\n", context);
  if (max_tokens) text += fmt::format("PARAMETER num_predict {}\n", *max_tokens);
  return text + fmt::format("\nTEMPLATE \"\"\"{}\"\"\"\n", template_for(chat, start_token));
}

}  // namespace kbit::ollama
