#include "train/report.h"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

namespace kbit::train {
namespace {

struct LossPoint {
  std::int64_t step;
  double loss;
};

std::vector<LossPoint> loss_curve(const RunState& state, bool held_out) {
  std::vector<LossPoint> points;
  for (const LogEntry& entry : state.history) {
    const double loss = entry.eval_loss.value_or(entry.loss);
    if (entry.eval_loss.has_value() == held_out && std::isfinite(loss)) {
      points.push_back({entry.step, loss});
    }
  }
  return points;
}

/// The smallest of 1, 2 and 5 times a power of ten that cuts `range` into at most six parts.
double tick_spacing(double range) {
  const double power = std::pow(10.0, std::floor(std::log10(range / 6)));
  for (const double factor : {1, 2, 5}) {
    if (range <= 6 * factor * power) return factor * power;
  }
  return 10 * power;
}

std::string loss_plot(const RunState& state) {
  constexpr double kLeft = 60;
  constexpr double kBottom = 320;
  constexpr double kWidth = 560;
  constexpr double kHeight = 280;
  double highest = 1e-3;
  for (const bool held_out : {false, true}) {
    for (const LossPoint& point : loss_curve(state, held_out))
      highest = std::max(highest, point.loss);
  }
  const double loss_tick = tick_spacing(highest);
  const auto ticks = static_cast<int>(std::ceil(highest / loss_tick));
  const auto steps = static_cast<double>(state.max_steps);
  const auto x = [&](std::int64_t step) {
    return kLeft + kWidth * static_cast<double>(step) / steps;
  };
  const auto y = [&](double loss) { return kBottom - kHeight * loss / (ticks * loss_tick); };

  std::string svg =
      "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 640 370' width='640' "
      "font-family='sans-serif' font-size='13' text-anchor='middle'>\n"
      "<rect width='640' height='370' fill='white'/>\n<text x='340' y='360'>step</text>\n";
  for (int i = 0; i <= ticks; ++i) {
    svg += fmt::format(
        "<path d='M{0} {1:.1f}h{2}' stroke='#ddd'/>"
        "<text x='{0}' y='{1:.1f}' dx='-8' dy='4' text-anchor='end'>{3:.3g}</text>\n",
        kLeft, y(i * loss_tick), kWidth, i * loss_tick);
  }
  const std::int64_t step_tick = std::llround(std::max(1.0, tick_spacing(steps)));
  for (std::int64_t step = 0; step <= state.max_steps; step += step_tick) {
    svg += fmt::format("<text x='{:.1f}' y='{}'>{}</text>\n", x(step), kBottom + 18, step);
  }
  for (const bool held_out : {false, true}) {
    std::string points;
    for (const LossPoint& point : loss_curve(state, held_out)) {
      points += fmt::format("{:.1f},{:.1f} ", x(point.step), y(point.loss));
    }
    if (points.empty()) continue;
    svg += fmt::format(
        "<polyline points='{0}' fill='none' stroke='{1}' stroke-width='2'/>\n"
        "<text x='{2}' y='24' fill='{1}'>{3} loss</text>\n",
        points, held_out ? "#c2410c" : "#1d4ed8", held_out ? 400 : 280,
        held_out ? "held-out" : "training");
  }
  return svg + "</svg>\n";
}

std::string model_card(const std::string& base_model, const RunState& state) {
  // The hub refuses a card whose base_model is not one of its ids.
  const std::string base = fs::exists(base_model) ? "" : "base_model: " + base_model + "\n";
  std::string card = fmt::format(
      "---\n{}library_name: peft\npipeline_tag: text-generation\ntags: [lora, sft, kbit]\n---\n\n"
      "# A LoRA adapter for {}\n\n"
      "Trained with kbit for {} steps, on {} tokens. Give this folder to `kbit run`, or to PEFT's\n"
      "`PeftModel.from_pretrained`.\n\n![Loss by step](loss.svg)\n\n"
      "| Loss | First | Last |\n|---|---|---|\n",
      base, base_model, state.step, state.tokens);
  for (const bool held_out : {false, true}) {
    const std::vector<LossPoint> curve = loss_curve(state, held_out);
    if (curve.empty()) continue;
    card += fmt::format("| {} | {:.4f} | {:.4f} |\n", held_out ? "Held out" : "Training",
                        curve.front().loss, curve.back().loss);
  }
  card += "\n| Setting | Value |\n|---|---|\n";
  for (const auto& [name, value] : state.settings)
    card += fmt::format("| {} | `{}` |\n", name, value);
  return card;
}

}  // namespace

void write_report(const fs::path& folder, const std::string& base_model, const RunState& state) {
  write_file(folder / "loss.svg", loss_plot(state));
  write_file(folder / "README.md", model_card(base_model, state));
}

}  // namespace kbit::train
