#include "cli/commands/line_editor.h"

#include <clocale>
#include <cstdio>
#include <new>
#include <string_view>

#include <langinfo.h>
#include <poll.h>
#include <unistd.h>

#include "base/interrupt.h"
#include "base/strings.h"
#include "cli/signals.h"
#include "kbit/error.h"

namespace kbit::cli {
namespace {

EditLine* open_editor() {
  // Models read UTF-8, and in the C locale libedit drops every byte outside ASCII.
  std::setlocale(LC_CTYPE, "");
  if (std::string_view(nl_langinfo(CODESET)) != "UTF-8") std::setlocale(LC_CTYPE, "C.UTF-8");
  // The prompt is not part of the result, so it goes to standard error.
  return el_init("kbit", stdin, stderr, stderr);
}

const char* prompt_text(EditLine* /*editor*/) {
  return ">>> ";
}

/// These keys submit the line. Enter is bound to `send_unless_pasted`, which pushes them.
constexpr const char* kSendKeys = "\x18\n";

/// Submits the line, unless more input follows faster than anyone types, which means a paste.
unsigned char send_unless_pasted(EditLine* editor, wint_t /*key*/) {
  constexpr int kPasteGapMilliseconds = 15;
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  if (poll(&input, 1, kPasteGapMilliseconds) > 0 && input.revents == POLLIN) {
    el_insertstr(editor, "\n");
    return CC_REFRESH;
  }
  el_push(editor, kSendKeys);
  return CC_NORM;
}

/// Clears a pending Ctrl-C, and returns whether there was one. Throws if the program is to end.
bool take_ctrl_c() {
  const bool pressed = interrupt_requested();
  clear_interrupt();
  if (terminating()) throw Interrupted();
  return pressed;
}

}  // namespace

LineEditor::LineEditor() : history_(history_init(), history_end), editor_(open_editor(), el_end) {
  if (!history_ || !editor_) throw std::bad_alloc();
  constexpr int kHistoryLines = 1000;
  HistEvent event{};
  history(history_.get(), &event, H_SETSIZE, kHistoryLines);
  history(history_.get(), &event, H_SETUNIQUE, 1);
  el_set(editor_.get(), EL_HIST, history, history_.get());
  el_set(editor_.get(), EL_PROMPT, prompt_text);
  el_set(editor_.get(), EL_EDITOR, "emacs");
  el_set(editor_.get(), EL_SIGNAL, 1);
  el_set(editor_.get(), EL_BIND, "^W", "ed-delete-prev-word", nullptr);
  el_set(editor_.get(), EL_BIND, "\\e[3~", "ed-delete-next-char", nullptr);
  el_wset(editor_.get(), EL_ADDFN, L"kbit-enter", L"Send, unless pasted", send_unless_pasted);
  el_set(editor_.get(), EL_BIND, kSendKeys, "ed-newline", nullptr);
  el_set(editor_.get(), EL_BIND, "^J", "kbit-enter", nullptr);
  el_set(editor_.get(), EL_BIND, "^M", "kbit-enter", nullptr);
  el_set(editor_.get(), EL_BIND, "^I", "ed-insert", nullptr);
  el_source(editor_.get(), nullptr);
}

std::optional<std::string> LineEditor::read_line() {
  take_ctrl_c();
  int length = 0;
  const char* typed = el_gets(editor_.get(), &length);
  const bool cancelled = take_ctrl_c();
  if (typed == nullptr) {
    std::fputc('\n', stderr);
    return cancelled ? std::optional<std::string>("") : std::nullopt;
  }
  std::string line(trim(typed));
  HistEvent event{};
  if (!line.empty()) history(history_.get(), &event, H_ENTER, line.c_str());
  return line;
}

}  // namespace kbit::cli
