// The conventions for the names of GGUF files, such as `Q4_K_M/Model-Q4_K_M-00001-of-00002.gguf`.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kbit::gguf {

bool has_extension(std::string_view file);

/// Returns the names of all parts of the split file that `file` is a part of, or else just `file`.
std::vector<std::string> parts_of(const std::string& file);

/// Returns the quantization that a name mentions last, such as "Q4_K_M" or "UD-Q4_K_XL", in upper
/// case. Returns an empty string if there is none.
std::string quantization_in(std::string_view name);

/// Returns one file of each GGUF model among `files`. Multimodal projectors, importance matrices
/// and MTP layers are not models.
std::vector<std::string> models_among(std::span<const std::string> files);

/// Returns the one of `models` that `tag` names, in any case: by its quantization, by its file's
/// name or by other whole words of that. An empty tag names them all. Unless exactly one matches,
/// throws an Error that lists the choices of `repository`.
std::string choose_model(std::span<const std::string> models, std::string_view tag,
                         std::string_view repository);

}  // namespace kbit::gguf
