#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/repository.h"
#include "model/config.h"
#include "nn/spec.h"

namespace kbit {

/// The paths of modules in a checkpoint. `{0}` stands for the layer's index, and `{1}` for the
/// expert's. Consecutive modules with the same path are fused into one matrix, in the order of
/// `modules_of`.
using ModulePaths = std::map<ModuleName, std::string_view>;

/// A model family: how to read its config.json, and what its tensors are called.
struct Family {
  std::string_view model_type;
  /// The causal LM classes of this model type, as `architectures` in config.json lists them.
  std::vector<std::string_view> architectures;

  /// The key of the object in config.json that describes the decoder. Empty for the top level.
  std::string_view section;
  /// Maps Llama's config keys to the family's names for them.
  std::map<std::string, std::string> keys;
  /// A JSON object with the defaults of absent keys, where they differ from Llama's.
  std::string_view defaults = "{}";
  /// Adds to the config what only the model's other files can tell. May be null.
  Config (*complete)(const Config& config, const Repository& repository) = nullptr;
  DecoderSpec (*describe)(const Config& config);

  /// The module paths that differ from Llama's.
  ModulePaths names;
  /// Unless empty, replaces the leading `model` of those paths.
  std::string_view body;
  /// Some checkpoints have the second string of a pair in their paths in place of the first.
  std::vector<std::pair<std::string_view, std::string_view>> path_aliases;
  /// Whether the layers' unquantized matrices are stored as [inputs, outputs] (GPT-2's Conv1D).
  bool transposed = false;
  /// The name suffixes of tensors that are ignored, since the config implies their values.
  std::vector<std::string_view> redundant;
  /// Parts of the model that text does not pass through, such as a vision tower. Saving copies
  /// them.
  std::vector<std::string_view> non_text_parts;
  /// The family's architecture in llama.cpp, if it has one. See convert/gguf/architecture.cpp.
  std::string_view gguf_architecture;

  /// `repository` may be null.
  DecoderSpec spec_of(const Config& config, const Repository* repository) const;
  std::string name_of(ModuleId module) const;
  /// The other paths that `path_aliases` allow for a module.
  std::vector<std::string> aliases_of(const std::string& path) const;
};

/// transformers 5 stacks the experts of an MoE block into a few parameters, with the same paths in
/// every family. Gives the path of the stack that starts with an expert's module, or of the router.
std::string stacked_path_of(ModuleId module);

/// Finds the config's family. Throws if it is not supported.
const Family& family_of(const Config& config);
/// Finds a family by its `model_type`, which must exist.
const Family& family_named(std::string_view model_type);

}  // namespace kbit
