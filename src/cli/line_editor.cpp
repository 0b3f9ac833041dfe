#include "cli/line_editor.h"

#include <clocale>
#include <cstdio>
#include <new>
#include <string_view>

#include <langinfo.h>

#include "base/interrupt.h"
#include "base/strings.h"

namespace kbit::cli {
namespace {

EditLine* open_editor() {
  // Models read UTF-8, and in the C locale libedit drops every byte outside ASCII.
  std::setlocale(LC_CTYPE, "");
  if (std::string_view(nl_langinfo(CODESET)) != "UTF-8") std::setlocale(LC_CTYPE, "C.UTF-8");
  // The prompt is no part of the result, so it goes to standard error.
  return el_init("kbit", stdin, stderr, stderr);
}

const char* prompt_text(EditLine* /*editor*/) {
  return ">>> ";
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
  el_source(editor_.get(), nullptr);
}

std::optional<std::string> LineEditor::read_line() {
  clear_interrupt();
  int length = 0;
  const char* typed = el_gets(editor_.get(), &length);
  const bool cancelled = interrupt_requested();
  clear_interrupt();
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
