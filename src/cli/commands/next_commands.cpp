#include "cli/commands/next_commands.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "base/files.h"
#include "base/os/shell.h"

namespace kbit::cli {
namespace {

/// A path that starts with a dash would be taken for an option.
std::string path_word(const std::string& path) {
  return shell_quoted(path.starts_with('-') ? "./" + path : path);
}

/// Returns a path beside the adapter's folder where nothing is yet.
std::string unused_sibling(const fs::path& adapter, std::string_view suffix) {
  fs::path stem = adapter.lexically_normal();
  if (stem.filename() == "." || stem.filename() == "..")
    stem = fs::absolute(stem).lexically_normal();
  if (!stem.has_filename()) stem = stem.parent_path();
  std::string path = fmt::format("{}-{}", stem.string(), suffix);
  std::error_code unknown;
  for (int number = 2; fs::exists(path, unknown); ++number)
    path = fmt::format("{}-{}-{}", stem.string(), suffix, number);
  return path;
}

/// Returns the files that hold the held-out rows, or none if they cannot be read again.
std::vector<std::string> held_out_sources(const TrainOptions& options) {
  if (options.eval_data.empty() && !options.datasets.empty()) return {};
  const std::vector<std::string>& files =
      options.eval_data.empty() ? options.data : options.eval_data;
  const auto is_stream = [](const std::string& file) {
    std::error_code unknown;
    return file == "-" || file.starts_with("/dev/") || fs::is_fifo(file, unknown);
  };
  return std::ranges::any_of(files, is_stream) ? std::vector<std::string>() : files;
}

/// Repeats the row options that the adapter's folder does not record.
std::string private_row_options(const TrainOptions& options) {
  std::string words;
  for (const auto& [name, text] : {std::pair{"system", &options.system},
                                   {"prompt-template", &options.prompt_template},
                                   {"completion-template", &options.completion_template}}) {
    if (!text->empty()) words += fmt::format(" --{}={}", name, shell_quoted(*text));
  }
  return words;
}

/// Repeats the run's metrics, or else its rewards. Rows of prompts have no loss to show without
/// them.
std::string scoring_options(const TrainOptions& options) {
  std::string words;
  for (const std::string& name : options.metric.empty() ? options.reward_funcs : options.metric)
    words += " " + shell_quoted(name);
  if (!words.empty()) return " --metric" + words;
  const bool has_only_prompts =
      options.method == "grpo" || options.method == "rloo" || options.method == "distill";
  return has_only_prompts ? " --generate" : "";
}

}  // namespace

std::string next_commands(const TrainOptions& options, const TrainResult& result,
                          const Terminal& terminal) {
  std::string lines;
  const auto add = [&](std::string_view label, const std::string& command) {
    // An escaped control character would name another file. A long command is left to the terminal
    // to wrap, since a line break would end it.
    if (printable(command) != command) return;
    lines += fmt::format("  {}{}\n", terminal.paint(fmt::format("{:<10}", label), Style::dim),
                         terminal.paint(command, Style::accent));
  };
  const std::string adapter = path_word(options.output_dir);
  const bool needs_text = options.method == "classify" || options.method == "reward";
  add("try it", "kbit run " + adapter + (needs_text ? " TEXT" : ""));
  if (const std::vector<std::string> files = held_out_sources(options);
      result.eval_loss && !files.empty()) {
    std::string command = "kbit eval " + adapter + " --held-out --data";
    for (const std::string& file : files) command += " " + path_word(file);
    add("score it", command + private_row_options(options) + scoring_options(options));
  }
  add("merge it", fmt::format("kbit merge {} -o {}", adapter,
                              path_word(unused_sibling(options.output_dir, "merged"))));
  return lines;
}

}  // namespace kbit::cli
