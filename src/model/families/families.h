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

/// The paths of modules. `{0}` stands for the layer's number, and `{1}` for the expert's.
/// Consecutive modules with the same path are rows of one matrix, in the order of `modules_of`.
using ModulePaths = std::map<ModuleName, std::string_view>;

/// All that sets one kind of model apart from the others.
struct Family {
  std::string_view model_type;
  /// The class names that mark a language model of this type, as against a classifier.
  std::vector<std::string_view> architectures;

  /// The object in config.json that describes the decoder, if not the whole.
  std::string_view section;
  /// The family's own names for Llama's keys.
  std::map<std::string, std::string> keys;
  /// JSON, with the values of absent keys where they are not Llama's.
  std::string_view defaults = "{}";
  /// Adds to the config what only the model's other files can tell. May be null.
  Config (*complete)(const Config& config, const Repository& repository) = nullptr;
  DecoderSpec (*describe)(const Config& config);

  /// Where they are not Llama's.
  ModulePaths names;
  /// What takes the place of `model` at the start of those, if anything does.
  std::string_view body;
  /// Some checkpoints have the second text in their paths in place of the first.
  std::vector<std::pair<std::string_view, std::string_view>> path_aliases;
  /// Whether the layers' matrices are stored as [inputs, outputs] until they are quantized.
  bool transposed = false;
  /// The suffixes of tensors that hold nothing but what the config implies.
  std::vector<std::string_view> redundant;
  /// Parts of the model that text does not pass through. They are copied when it is saved.
  std::vector<std::string_view> non_text_parts;
  /// The name of its network in llama.cpp, if that has it: see convert/gguf/architecture.cpp.
  std::string_view gguf_architecture;

  /// `repository` may be null.
  DecoderSpec spec_of(const Config& config, const Repository* repository) const;
  std::string name_of(ModuleId module) const;
  /// What `path_aliases` make of a path.
  std::vector<std::string> aliases_of(const std::string& path) const;
};

/// transformers 5 stacks the experts of an MoE block into a few parameters, with the same paths in
/// every family. Gives the path of the stack that starts with an expert's module, or of the router.
std::string stacked_path_of(ModuleId module);

/// Throws if the config is of a kind that is not supported.
const Family& family_of(const Config& config);
/// For the `model_type` of a family.
const Family& family_named(std::string_view model_type);

}  // namespace kbit
