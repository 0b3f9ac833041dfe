// The keys that kbit adds to the GGUF files that it writes, so that no fine-tune is applied twice.
#pragma once

#include <string_view>

namespace kbit::gguf {

/// In a model: the adapters that are merged in, as in Architecture::merged_adapters.
inline constexpr std::string_view kMergedAdaptersKey = "kbit.merged_adapters";
/// In a LoRA: the training run that it comes from, as in AdapterBase::lineage.
inline constexpr std::string_view kLineageKey = "kbit.lineage";

}  // namespace kbit::gguf
