#include <algorithm>

#include <fmt/core.h>

#include "base/strings.h"
#include "kbit/runtime.h"
#include "model/digest.h"
#include "train/report/report.h"

namespace kbit::train {
namespace {

constexpr std::string_view kSignature = "<!-- kbit ";

/// Returns a code block whose fence is longer than any run of backticks in `text`.
std::string fenced(std::string_view text, std::string_view language = "text") {
  size_t longest = 2;
  for (size_t at = 0, run = 0; at < text.size(); ++at) {
    run = text[at] == '`' ? run + 1 : 0;
    longest = std::max(longest, run);
  }
  return fmt::format("{0}{1}\n{2}\n{0}\n\n", std::string(longest + 1, '`'), language, text);
}

std::string markdown_text(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (std::string_view("\\`*_[]<>&|!#").find(c) != std::string_view::npos) escaped += '\\';
    escaped += c == '\n' || c == '\r' ? ' ' : c;
  }
  return escaped;
}

std::string results(const ModelCardInfo& info, const RunState& state) {
  std::string table = "| | Step | Loss | Token accuracy |\n|---|---|---|---|\n";
  for (const bool held_out : {false, true}) {
    const std::vector<LossPoint> curve = loss_curve(state, held_out);
    for (const LossPoint& point : curve) {
      if (&point != &curve.front() && &point != &curve.back() && point.step != info.step) continue;
      table += fmt::format("| {} | {} | {:.4f} | {:.1f}% |\n", held_out ? "Held out" : "Training",
                           point.step, point.loss, 100 * point.accuracy);
    }
  }
  return table + "\n";
}

}  // namespace

std::string signed_card(const std::string& card) {
  return fmt::format("{}{}{:016x} -->\n", card, kSignature,
                     mixed_with(0, std::as_bytes(std::span(card))));
}

bool is_unedited_card(const std::string& text) {
  return text == signed_card(text.substr(0, text.rfind(kSignature)));
}

std::string model_card(const ModelCardInfo& info, const RunState& state) {
  // The hub refuses a card whose base_model is not one of its ids. A folder's path is absolute.
  const bool is_on_hub = !info.base_model.starts_with('/');
  // The name of a GGUF file follows the id.
  const std::string hub_id =
      info.base_model.substr(0, info.base_model.find('/', info.base_model.find('/') + 1));
  std::string card = fmt::format(
      "---\n{}library_name: peft\npipeline_tag: text-generation\ntags: [lora, sft, kbit]\n---\n\n"
      "# A LoRA adapter for {}\n\n"
      "Trained with kbit {} for {}, on {}{}. Give this folder to `kbit run`, or to PEFT's\n"
      "`PeftModel.from_pretrained`.\n\n![Loss by step](loss.svg)\n\n",
      is_on_hub ? "base_model: " + hub_id + "\n" : "", markdown_text(info.base_model), version(),
      counted(state.step, "step"), counted(state.tokens, "token"),
      info.step != state.step ? fmt::format("; this is the best, of step {}", info.step) : "");
  if (info.is_for_plain_text) {
    card +=
        "It was trained on plain text, so give it prompts as they are, without a chat template.\n"
        "`kbit run` does that; a server does at `/v1/completions`.\n\n";
  }
  if (info.is_base_multimodal) {
    card +=
        "For PEFT, load the base with `AutoModelForImageTextToText`, since the adapter has the "
        "module\n"
        "names of the whole multimodal model. Only its text model was trained.\n\n";
  }
  if (!info.own_quantization.empty()) {
    card += fmt::format(
        "Its base was quantized with `{}`. PEFT needs that base as `kbit quantize`\n"
        "saves it, since transformers would round the original differently.\n\n",
        info.own_quantization);
  }
  card += results(info, state) + "## To repeat the run\n\n";
  if (!info.command.empty()) {
    card += fenced(info.command, "sh") +
            "Put your own paths in place of the words in capitals. MODEL is the base, or the\n"
            "adapter that the run started from.\n\n";
  }
  std::string settings;
  for (const auto& [name, value] : state.settings) settings += fmt::format("{}: {}\n", name, value);
  return card + "The settings in force:\n\n" + fenced(trim(settings));
}

}  // namespace kbit::train
