#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backend/cpu/kernels.h"
#include "kbit/doctor.h"

namespace kbit::cpu {

/// The instruction sets that this CPU can run, the best first. The scalar emulations come last.
std::vector<std::string> available_isas();
bool is_emulation(std::string_view isa);
/// The name of the scalar emulation that gives the same bits.
std::string emulation_of(std::string_view isa);
/// The instruction set that KBIT_ISA names, or else the best that passes its check.
Choice<std::string> choose_isa();
Kernels kernels_for(std::string_view isa);

}  // namespace kbit::cpu
