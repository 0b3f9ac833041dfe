// What a front end must know about a stored run before it reads the options that resume it.
#pragma once

#include <string>

namespace kbit {

/// Whether the run that would be resumed from `place`, an output folder or a checkpoint, began when
/// TRL's config files still got kbit's defaults. It is false if there is no readable checkpoint.
/// `overwrite` is the resuming run's option.
bool predates_trl_defaults(const std::string& place, bool overwrite);

}  // namespace kbit
