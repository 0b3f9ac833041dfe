#include "train/report/console.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/styled_log.h"
#include "base/table.h"
#include "base/time_span.h"
#include "base/utf8.h"
#include "train/report/log_entry.h"
#include "train/report/progress_bar.h"

namespace kbit::train {
namespace {

/// Returns texts such as "loss 0.6931", for the lead metrics that the entry has.
std::vector<std::string> lead_figures(const MethodReport& method, const LogEntry& entry) {
  std::vector<std::string> figures;
  for (const LeadMetric& lead : method.leads) {
    if (const std::optional<double> value = entry.metric(lead.name))
      figures.push_back(fmt::format("{} {}", lead.label, lead.format(*value)));
  }
  return figures;
}

std::string lead_line(const MethodReport& method, const LogEntry& entry) {
  return fmt::format("{}", fmt::join(lead_figures(method, entry), "  "));
}

/// A text of the user's or the model's.
struct Excerpt {
  std::string label;
  std::string_view text;
  Style style = Style::plain;
  /// Whether a long text loses its start, and not its end.
  bool keeps_end = false;
};

/// Writes the text as a JSON string, so that it takes one line.
void log_quoted(const Excerpt& excerpt) {
  constexpr size_t kShownBytes = 240;
  std::string_view text = excerpt.text;
  const bool is_cut = text.size() > kShownBytes;
  if (is_cut && excerpt.keeps_end) {
    text.remove_prefix(utf8::floor_boundary(text, text.size() - kShownBytes));
  } else if (is_cut) {
    text = text.substr(0, utf8::floor_boundary(text, kShownBytes));
  }
  log::info("  {}: {}{}{}", excerpt.label, is_cut && excerpt.keeps_end ? "..." : "",
            Json(text).dump(-1, ' ', false, Json::error_handler_t::replace),
            is_cut && !excerpt.keeps_end ? "..." : "");
}

/// Returns the first or the last few lines of the text, without empty ones.
std::vector<std::string> excerpt_lines(const Excerpt& excerpt, size_t width) {
  constexpr size_t kMaxLines = 3;
  std::vector<std::string> lines;
  for (std::string_view rest = trim(excerpt.text); !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    if (trim(line).empty()) continue;
    for (std::string& part : wrapped(printable(replace_all(line, "\t", "  ")), width))
      lines.push_back(std::move(part));
  }
  if (lines.size() <= kMaxLines) return lines;
  if (excerpt.keeps_end) {
    lines.erase(lines.begin(), lines.end() - kMaxLines);
    lines.front().insert(0, "…");
  } else {
    lines.resize(kMaxLines);
    lines.back() += "…";
  }
  return lines;
}

void show_excerpt(const Excerpt& excerpt) {
  const Terminal terminal = log::terminal();
  if (terminal.columns == 0) return log_quoted(excerpt);
  constexpr size_t kLabelColumns = 12;
  constexpr size_t kMinTextColumns = 8;
  // The rule takes three columns, and an ellipsis may take one more.
  const size_t width =
      std::max(terminal.columns, kLabelColumns + 4 + kMinTextColumns) - kLabelColumns - 4;
  std::vector<std::string> lines = excerpt_lines(excerpt, width);
  const bool is_empty = lines.empty();
  if (is_empty) lines.emplace_back("(empty)");
  std::string text;
  for (const std::string& line : lines) {
    const std::string label = text.empty() ? excerpt.label : "";
    text += terminal.paint(fmt::format("{:>{}} │ ", label, kLabelColumns), Style::dim);
    text += terminal.paint(line, is_empty ? Style::dim : excerpt.style) + "\n";
  }
  log::styled(text);
}

}  // namespace

Console::~Console() {
  if (max_steps_ > 0) log::status("");
}

void Console::start(const RunState& state, const ModelText& text,
                    const std::vector<std::string>& prompts, std::vector<std::string> references) {
  last_turn_ = LastTurn(text);
  references_ = std::move(references);
  step_ = state.step;
  max_steps_ = state.max_steps;
  for (const LogEntry& entry : state.history) {
    if (!entry.eval_loss) add_to_trend(entry);
  }
  end_paragraph();
  for (size_t i = 0; i < prompts.size(); ++i) {
    show_excerpt({.label = fmt::format("prompt {}", i + 1),
                  .text = last_turn_.of(prompts[i]),
                  .keeps_end = true});
    if (i < references_.size() && !references_[i].empty())
      show_excerpt({fmt::format("expected {}", i + 1), references_[i], Style::good});
  }
  has_paragraph_ = !prompts.empty();
  end_paragraph();
  draw_bar();
}

void Console::add_to_trend(const LogEntry& values) {
  const double value = values.metric(method_.leads.front().name).value_or(std::nan(""));
  if (std::isfinite(value)) trend_.push_back({static_cast<double>(values.step), value});
}

void Console::step(const RunState& state, const LogEntry& values, const Pace& pace) {
  constexpr double kRedrawSeconds = 0.1;
  const bool is_first = latest_.step == 0;
  step_ = state.step;
  latest_ = values;
  pace_ = pace;
  if (!log::on_terminal()) return;
  add_to_trend(values);
  if (is_first || step_ == max_steps_ || since_drawing_.seconds() >= kRedrawSeconds) draw_bar();
}

void Console::log(const RunState& state) {
  const LogEntry& entry = state.history.back();
  if (entry.eval_loss) {
    show_evaluation(state);
    draw_bar();
  } else if (!log::on_terminal()) {
    log::info("step {}/{}  {}  learning rate {:.2e}  {:.0f} tokens/s  {}", step_, max_steps_,
              lead_line(method_, entry), entry.learning_rate, pace_.tokens_per_second, time_left());
  }
}

void Console::show_evaluation(const RunState& state) {
  const LogEntry& entry = state.history.back();
  const bool is_best = &entry == best_evaluation(state.history, method_.best) &&
                       &entry != entry_at(state.history, /*held_out=*/true, 0);
  const Terminal terminal = log::terminal();
  has_paragraph_ = true;
  if (terminal.columns == 0) {
    log::info("step {}/{}  held-out {}{}", entry.step, max_steps_, lead_line(method_, entry),
              is_best ? "  (best so far)" : "");
  } else {
    TextTable line("l", 2);
    line.add_row({{fmt::format("step {:>{}}", entry.step, fmt::formatted_size("{}", max_steps_)),
                   Style::bold},
                  "held-out " + lead_line(method_, entry),
                  {is_best ? "★ best so far" : "", Style::good}});
    log::styled(line.render(terminal));
  }
  for (size_t i = 0; i < entry.samples.size(); ++i) {
    const bool is_right = i < references_.size() && trim(references_[i]) == trim(entry.samples[i]);
    const std::string label = fmt::format("answer {}", i + 1);
    if (terminal.columns > 0 && i < answers_.size() && answers_[i] == entry.samples[i]) {
      show_excerpt({label, is_right ? "(as before: right)" : "(as before)", Style::dim});
    } else {
      show_excerpt({label, entry.samples[i], is_right ? Style::good : Style::plain});
    }
  }
  answers_ = entry.samples;
  if (!answers_.empty() && entry.step < max_steps_) end_paragraph();
}

void Console::rollouts(std::span<const ShownRollout> group) {
  constexpr std::int64_t kShowings = 5;
  if (group.empty() || step_ < next_rollouts_) return;
  next_rollouts_ = step_ + std::max(kShowings, max_steps_ / kShowings);
  end_paragraph();
  has_paragraph_ = true;
  const auto [worst, best] = std::ranges::minmax_element(group, {}, &ShownRollout::reward);
  const auto show = [](const ShownRollout& rollout, Style style) {
    show_excerpt({rollout.reward ? fmt::format("reward {:.3g}", *rollout.reward) : "completion",
                  rollout.completion, style});
  };
  const Terminal terminal = log::terminal();
  const std::string step = terminal.columns > 0 ? fmt::format("  step {:>{}}", step_ + 1,
                                                              fmt::formatted_size("{}", max_steps_))
                                                : fmt::format("before step {}", step_ + 1);
  log::styled(terminal.paint(step, Style::bold) + "  sampled\n");
  show_excerpt({.label = "prompt", .text = last_turn_.of(best->prompt), .keeps_end = true});
  const bool differ = best->reward != worst->reward;
  show(*best, differ ? Style::good : Style::plain);
  if (differ) show(*worst, Style::plain);
  end_paragraph();
  draw_bar();
}

void Console::end_paragraph() {
  if (log::on_terminal() && std::exchange(has_paragraph_, false)) log::styled("\n");
}

std::string Console::time_left() const {
  return time_span(pace_.seconds_per_step * static_cast<double>(max_steps_ - step_)) + " left";
}

void Console::draw_bar() {
  if (!log::on_terminal()) return;
  since_drawing_ = {};
  ProgressBar bar{.step = step_, .max_steps = max_steps_, .trend = trend_};
  if (latest_.step > 0) {
    bar.figures = lead_figures(method_, latest_);
    bar.speed = fmt::format("{:.0f} tokens/s", pace_.tokens_per_second);
    bar.time_left = time_left();
  }
  log::styled_status(bar.render(log::terminal()));
}

void Console::finish(const RunState& state, const TrainResult& result) {
  log::status("");
  const Terminal terminal = log::terminal();
  if (terminal.columns == 0 || state.history.empty()) return;
  const LogEntry* best = best_evaluation(state.history, method_.best);
  std::vector<std::int64_t> steps{0, result.adapter_step, state.step};
  if (best != nullptr) steps.push_back(best->step);
  std::ranges::sort(steps);
  steps.erase(std::unique(steps.begin(), steps.end()), steps.end());

  TextTable table("lr", 2);
  std::vector<std::string> header{""};
  std::vector<TextTable::Cell> notes{""};
  for (const std::int64_t step : steps) {
    header.push_back(step == 0 ? "start" : fmt::format("step {}", step));
    const bool is_best = best != nullptr && step == best->step;
    const bool is_saved = step == result.adapter_step;
    notes.emplace_back(
        is_best ? (is_saved ? "★ best, saved" : "★ best") : (is_saved ? "saved" : ""),
        is_best ? Style::good : Style::dim);
  }
  table.add_header(header);
  for (const bool held_out : {true, false}) {
    for (const LeadMetric& lead : method_.leads) {
      std::vector<TextTable::Cell> row{
          {fmt::format("{} {}", held_out ? "held-out" : "training", lead.label), Style::dim}};
      bool has_value = false;
      for (const std::int64_t step : steps) {
        const LogEntry* entry = entry_at(state.history, held_out, step);
        const std::optional<double> value = entry ? entry->metric(lead.name) : std::nullopt;
        row.emplace_back(value ? lead.format(*value) : "");
        has_value |= value.has_value();
      }
      if (has_value) table.add_row(std::move(row));
    }
  }
  if (best != nullptr) table.add_row(std::move(notes));
  log::styled("\n" + table.render(terminal) + "\n");
}

}  // namespace kbit::train
