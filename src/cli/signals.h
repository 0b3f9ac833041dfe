#pragma once

namespace kbit::cli {

/// SIGINT, SIGTERM and SIGHUP request an interrupt, so that the program unwinds and cleans up. A
/// second Ctrl-C exits at once.
void handle_signals();
/// Whether a signal has asked the whole program to end. Ctrl-C asks only to stop the current work.
bool terminating();
/// The exit status after an interrupt: 128 plus the signal's number, as shells report it.
int interrupted_status();

}  // namespace kbit::cli
