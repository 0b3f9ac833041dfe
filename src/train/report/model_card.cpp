#include "train/report/model_card.h"

#include <algorithm>
#include <cctype>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "kbit/runtime.h"
#include "model/digest.h"
#include "train/report/log_entry.h"
#include "train/report/plot.h"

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

std::string capitalized(std::string_view text) {
  return static_cast<char>(std::toupper(text.front())) + std::string(text.substr(1));
}

std::string results(const ModelCardInfo& info, const RunState& state) {
  std::vector<LeadMetric> leads = method_report(info.method).leads;
  std::erase_if(leads,
                [&](const LeadMetric& lead) { return !has_metric(state.history, lead.name); });
  std::string table = "| | Step |";
  std::string rule = "|---|---|";
  for (const LeadMetric& lead : leads) {
    table += " " + capitalized(lead.label) + " |";
    rule += "---|";
  }
  table += "\n" + rule + "\n";
  for (const bool held_out : {false, true}) {
    const LogEntry* first = entry_at(state.history, held_out, 0);
    const LogEntry* last = entry_at(state.history, held_out, state.step);
    for (const LogEntry& entry : state.history) {
      if (entry.eval_loss.has_value() != held_out) continue;
      if (&entry != first && &entry != last && entry.step != info.step) continue;
      table += fmt::format("| {} | {} |", held_out ? "Held out" : "Training", entry.step);
      for (const LeadMetric& lead : leads) {
        const std::optional<double> value = entry.metric(lead.name);
        table += " " + (value ? lead.format(*value) : "") + " |";
      }
      table += "\n";
    }
  }
  return table + "\n";
}

/// Returns the method's name, as a link to its paper if it has one.
std::string method_link(const MethodReport& method) {
  if (method.paper.empty()) return std::string(method.title);
  return fmt::format("[{}](https://arxiv.org/abs/{})", method.title, method.paper);
}

/// PEFT saves neither the labels nor the pad token, so the card shows how to give them.
std::string score_head_usage(const ScoreHead& head) {
  std::string arguments = "\"ADAPTER\",\n    id2label={\n";
  for (size_t id = 0; id < head.labels.size(); ++id)
    arguments += fmt::format("        {}: {},\n", id, Json(head.labels[id]).dump());
  std::string code = fmt::format(
      "from peft import AutoPeftModelForSequenceClassification\n"
      "from transformers import AutoTokenizer\n\n"
      "tokenizer = AutoTokenizer.from_pretrained(\"ADAPTER\")\n"
      "model = AutoPeftModelForSequenceClassification.from_pretrained(\n    {}    }},\n)",
      arguments);
  if (head.pad_token_id)
    code += fmt::format("\nmodel.config.get_text_config().pad_token_id = {}", *head.pad_token_id);
  const char* input = "plain text";
  if (head.input == ScoreHead::Input::text_with_eos)
    input = "plain text that ends in the EOS token";
  if (head.input == ScoreHead::Input::chat) input = "chats, without a generation prompt";
  return fmt::format(
      "It has a score head, and was trained on {}.\nIn transformers, add a `quantization_config` "
      "if "
      "the base was quantized:\n\n{}",
      input, fenced(code, "python"));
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
  const MethodReport& method = method_report(info.method);
  std::string card = fmt::format(
      "---\n{}library_name: peft\npipeline_tag: {}\ntags: [lora, {}, kbit]\n---\n\n"
      "# A LoRA adapter for {}\n\n"
      "Trained by {} with kbit {} for {}, on {}{}. Give this folder to `kbit run`, or to PEFT's\n"
      "`PeftModel.from_pretrained`.\n\n",
      is_on_hub ? "base_model: " + hub_id + "\n" : "", method.pipeline, method.tag,
      markdown_text(info.base_model), method_link(method), version(), counted(state.step, "step"),
      counted(state.tokens, "token"),
      info.step != state.step ? fmt::format("; this is the best, of step {}", info.step) : "");
  card += fmt::format("![{} by step]({})\n\n", capitalized(method.leads.front().label), kPlotFile);
  if (info.score_head) {
    card += score_head_usage(*info.score_head);
  } else if (info.is_for_plain_text) {
    card +=
        "It was trained on plain text, so give it prompts as they are, without a chat template.\n"
        "`kbit run` does that; a server does at `/v1/completions`.\n\n";
  }
  if (info.is_base_multimodal && !info.score_head) {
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
