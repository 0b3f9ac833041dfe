#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/repository.h"
#include "model/config.h"
#include "model/families/expert_format.h"
#include "nn/spec.h"

namespace kbit {

/// The paths of modules in a checkpoint. `{0}` stands for the layer's index, and `{1}` for the
/// expert's. Consecutive modules with the same path are fused into one matrix, in the order of
/// `modules_of`.
using ModulePaths = std::map<ModuleName, std::string_view>;

/// Whether `name` is a run of whole components of the path, naming the module or one that contains
/// it.
bool lies_within(std::string_view path, std::string_view name);

struct Wrapper;

/// A model family: how to read its config.json, and what its tensors are called.
struct Family {
  std::string_view model_type;
  /// The causal LM classes of this model type, as `architectures` in config.json lists them.
  std::vector<std::string_view> architectures;

  /// Maps Llama's config keys to the family's names for them.
  std::map<std::string, std::string> keys;
  /// A JSON object with the defaults of absent keys, where they differ from Llama's.
  std::string_view defaults = "{}";
  /// Adds to the config what only the model's other files can tell. May be null.
  Config (*complete)(const Config& config, const Repository& repository) = nullptr;
  DecoderSpec (*describe)(const Config& config);

  /// The module paths that differ from Llama's, as they are in transformers' causal LM class.
  ModulePaths names;
  /// Files may have the second string of a pair in their paths in place of the first.
  std::vector<std::pair<std::string_view, std::string_view>> path_aliases;
  ExpertFormat experts;
  /// Whether the layers' unquantized matrices are stored as [inputs, outputs] (GPT-2's Conv1D).
  bool transposed = false;
  /// Tensors that no module claims are dropped, from checkpoints and adapters, if their path
  /// contains one of these as whole components.
  std::vector<std::string_view> unused;
  /// The path of the multi-token prediction (MTP) layers, if checkpoints may have any. `{0}` stands
  /// for the number of layers. kbit does not run them, but saving copies them.
  std::string_view mtp;
  /// The modules that transformers keeps in float32. Like raw tensors, they are never rounded to
  /// the model's dtype. A matrix among them is also multiplied in float32.
  std::vector<ModuleName> keep_in_fp32;
  /// The last parts of the module paths that PEFT refuses as LoRA targets in this family.
  std::vector<std::string_view> refused_targets;
  /// The family's architecture in llama.cpp, if it has one. See model/gguf/architecture.cpp.
  std::string_view gguf_architecture;

  // The registry sets the rest.

  /// The wrapper that this is the text model of, inside it or saved alone. May be null.
  const Wrapper* wrapper = nullptr;
  /// Whether the checkpoint is the whole wrapper. `model_type` and `architectures` are then its.
  bool is_wrapped = false;

  /// The object that describes the decoder: a wrapper's `text_config`, or else the whole config.
  Config text_config(const Config& config) const;
  Json& text_config(Json& config) const;
  /// `repository` may be null. An embedding model's spec has a placeholder in place of the LM head:
  /// a score head with one output, which nothing reads.
  DecoderSpec spec_of(const Config& config, const Repository* repository) const;
  /// The name of the family's `...ForSequenceClassification` class, whether or not transformers has
  /// one.
  std::string classifier_class() const;
  /// Whether a class in a config's `architectures` is this family's with a score head.
  bool is_classifier(std::string_view class_name) const;
  /// Whether such a class is this family's decoder without any head, such as `LlamaModel`.
  bool is_base_model(std::string_view class_name) const;
  /// What the paths of the decoder's modules start with: `model`, or Wrapper::body.
  std::string_view body() const;
  /// The module's path in the class that the checkpoint names.
  std::string name_of(ModuleId module) const;
  /// That path in the causal LM class of the text model alone.
  std::string without_wrapper(const std::string& path) const;
  /// The other paths that a checkpoint or an adapter may have for a module, such as that in a base
  /// model, which lacks the leading `model`.
  std::vector<std::string> aliases_of(const std::string& path) const;
  /// The entry of Wrapper::towers that a tensor belongs to, or else an empty string.
  std::string_view tower_of(std::string_view tensor) const;
  /// `mtp` for one model.
  std::string mtp_path(const DecoderSpec& spec) const;
  /// Whether a tensor belongs to the MTP layers.
  bool is_in_mtp(std::string_view tensor, const DecoderSpec& spec) const;
  /// Whether `unused` covers a tensor.
  bool is_unused(std::string_view tensor) const;
};

/// A multimodal model, of which kbit runs the text model.
struct Wrapper {
  std::string_view model_type;
  std::vector<std::string_view> architectures;
  /// The families that its `text_config` may describe. The first is the default.
  std::vector<const Family*> text_models;
  /// The modules that text does not pass through, such as a vision tower. Saving copies them.
  std::vector<std::string_view> towers;
  /// Replaces the leading `model` of the text model's paths.
  std::string_view body = "model.language_model";
  /// Whether the head is tied by default even if the text model's is not.
  bool ties_head = false;
};

/// Finds the config's family. Throws if it is not supported.
const Family& family_of(const Config& config);

}  // namespace kbit
