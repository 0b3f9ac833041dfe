#include "cli/commands/chat.h"

#include <algorithm>
#include <cctype>

#include "base/log.h"
#include "cli/commands/line_editor.h"
#include "cli/output.h"
#include "cli/signals.h"
#include "kbit/ranks.h"

namespace kbit::cli {
namespace {

constexpr std::string_view kChatHelp =
    "/clear  Forget the conversation\n"
    "/exit   Leave, as Ctrl-D does\n"
    "/help   Show this\n"
    "Ctrl-C stops an answer. The arrow keys edit the line and recall earlier ones.\n";

/// Only a slash followed by letters is a command, so that a message may start with a path.
bool looks_like_chat_command(std::string_view line) {
  return line.starts_with('/') &&
         std::ranges::all_of(line.substr(1), [](unsigned char c) { return std::isalpha(c) != 0; });
}

void answer_in_chat(Answerer& answerer, const std::string& line) {
  try {
    answerer.print_answer(line);
  } catch (const Interrupted&) {
    if (terminating()) throw;
    log::info("stopped");
  } catch (const RankLost&) {
    throw;
  } catch (const Error& failure) {
    log::write(LogLevel::error, failure.what());
    if (!answerer.raw())
      log::info("That message was dropped. /clear forgets the earlier ones too.");
  }
}

}  // namespace

void chat(Answerer& answerer) {
  LineEditor editor;
  log::info("Type a message, or /help.");
  while (const auto line = editor.read_line()) {
    if (*line == "/exit") return;
    if (*line == "/help") {
      print(kChatHelp);
    } else if (*line == "/clear") {
      answerer.forget();
      log::info("The conversation is forgotten.");
    } else if (looks_like_chat_command(*line)) {
      log::warning("unknown command {}; /help lists the commands", *line);
    } else if (!line->empty()) {
      answer_in_chat(answerer, *line);
    }
  }
}

}  // namespace kbit::cli
