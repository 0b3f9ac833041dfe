// A GPU is checked before its first use, by the installed `kbit` with the arguments `--check-gpu
// N`. A crash or a hang then ends only that process.
#pragma once

#include <string>

namespace kbit {

/// That process calls only this. It compares cuda:`index` with the reference back end, and returns
/// the checks as a line of JSON. SIGALRM ends the process if that takes too long.
std::string run_gpu_check(int index);

}  // namespace kbit
