// A load plan says where each module's weights come from and how they are stored. Making it finds
// every error that needs no weights, and loading then streams the modules through it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kbit/doctor.h"
#include "kbit/placement.h"
#include "model/config.h"
#include "model/families/families.h"
#include "model/formats/bitsandbytes.h"
#include "model/loading/policy.h"
#include "model/score_head.h"
#include "nn/spec.h"

namespace kbit {

/// What config.json says about a model. It can be checked before any weights are downloaded.
struct Architecture {
  /// Few families need to look at the other files of the `repository`.
  explicit Architecture(const Config& config, const Repository* repository = nullptr);

  /// Whether the model has neither an LM head nor a score head.
  bool is_embedding_model() const { return spec.head.labels != 0 && !score_head; }

  const Family& family;
  /// The quantized format that the checkpoint declares, or null.
  std::shared_ptr<const CheckpointFormat> format;
  /// That format's config, in the terms of kbit's own quantizers.
  std::optional<QuantConfig> quantized;
  DecoderSpec spec;
  /// Present for a classifier or a reward model.
  std::optional<ScoreHead> score_head;
  /// The type that the checkpoint declares.
  std::optional<DType> dtype;
  /// Whether `kbit merge` wrote the checkpoint.
  bool is_merged;
  /// The digests of the adapters that are merged in, in their order. kUnknownAdapter stands for
  /// whatever went into a checkpoint that has kMergedKey and no such list.
  std::vector<std::string> merged_adapters;
  /// Whether quantizing must use stochastic rounding, so as not to lose those adapters' updates.
  bool has_merged_update;
  /// The 4-bit format of the base that they were merged into. Plain NF4 if it is not recorded.
  Quantization merged_base;
};

/// The keys of config.json that describe a merge.
inline constexpr const char* kMergedKey = "kbit_merged";
inline constexpr const char* kMergedAdaptersKey = "kbit_merged_adapters";
inline constexpr const char* kMergedBaseKey = "kbit_merged_base";
inline constexpr const char* kUnknownAdapter = "unknown";
/// The key that marks a merged adapter that was trained on plain text alone.
inline constexpr const char* kPlainTextKey = "kbit_plain_text";
/// The key that names the QuantMethod of a quantized checkpoint, unless that is `plain`.
inline constexpr const char* kQuantMethodKey = "kbit_encoder";

/// The name of the tensor that holds the weight of the module at `path`.
std::string weight_name_of(const std::string& path, ModuleKind kind);

struct ModulePlan {
  /// For a fused matrix: the id of its first part, and the rows of all.
  ModuleSpec spec;
  /// The modules that are fused into this matrix, in the order of its rows. Usually only `spec`.
  std::vector<ModuleSpec> parts;
  /// The module's path in the checkpoint (`name`), and in the model that transformers builds
  /// (`path`). They seldom differ.
  std::string name;
  std::string path;
  /// Whether its weight is stored as [inputs, outputs] when it is not quantized.
  bool transposed = false;
  /// The weights are in one of these two, or in neither if the plan was made without tensors.
  std::optional<StoredTensor> weight;
  std::shared_ptr<const StoredMatrix> quantized;
  std::optional<StoredTensor> bias;
  /// The types that the weight and the bias are cast to before anything else.
  DType dtype;
  DType bias_dtype;
  Storage storage = Storage::float32;
  /// For 4-bit storage: the number of weights that have one scale.
  int block_size = 64;
  /// For Storage::other: StoredType::name.
  std::string type_name;
  /// What the back end is told. `store_as` keeps it in step with the three fields above.
  MatrixFormat format;
  bool nested = false;
  QuantMethod method = QuantMethod::plain;
  /// Whether the weight may hold a merged update, and so gets stochastic rounding where needed.
  bool has_merged_update = false;
  /// Whether an option has it cast to float32.
  bool kept_in_fp32 = false;
  /// Whether it stays in its stored type: a raw tensor, a score head, or one of
  /// Family::keep_in_fp32.
  bool keeps_dtype = false;
  std::string reason;
  /// Whether the weight is tied to another module's.
  bool tied = false;
  /// Whether it is a score head that the checkpoint lacks, and that an adapter always replaces.
  bool is_new = false;
  /// Whether it stands for the head that an embedding model lacks. It is never counted or saved.
  bool is_placeholder = false;

  void store_as(Storage new_storage);
  void store_as(const StoredType& type);
  /// Whether the module is quantized in the checkpoint, and is to stay as it is there.
  bool keeps_stored_codes() const;
  /// The tensor of its weight or of its codes. Null if it has none in a file.
  const StoredTensor* stored_tensor() const;
  /// The name of its weight in the checkpoint.
  std::string weight_name() const;
  /// The shape of its weight when it is not quantized.
  std::vector<std::int64_t> stored_shape() const;
  /// Whether this is an embedding that can be read from its file, since it is quantized there or
  /// casting changes no value.
  bool stays_mapped() const;
  /// Whether `other`, another plan for the same module, gives the same weights.
  bool has_weights_of(const ModulePlan& other) const;
};

struct LoadPlan {
  const Family* family;
  DecoderSpec spec;
  Choice<DType> dtype;
  Compute compute;
  /// Absent if no module is quantized.
  std::optional<Quantization> quantization;
  /// The format of the checkpoint's quantized modules. Null if it has none.
  std::shared_ptr<const CheckpointFormat> format;
  /// The embedding comes first, and the LM head or the score head last.
  std::vector<ModulePlan> modules;
  /// The tensors of each of Wrapper::towers.
  std::map<std::string, TensorIndex> towers;
  /// The tensors under Family::mtp.
  TensorIndex mtp;
  /// The options that cannot apply, because the checkpoint is already quantized.
  std::vector<std::string> overruled;
  /// Warnings about options and tensors that have no effect.
  std::vector<std::string> warnings;
  /// The memory that an adapter takes beside the modules.
  std::uint64_t adapter_bytes = 0;
  /// The tensor-parallel rank whose shard is loaded. All other fields describe the whole model.
  int rank = 0;
  int ranks = 1;
  /// What a GPU leaves in host memory. `place` sets it.
  Placement placement;
  /// See Architecture::merged_base.
  Quantization merged_base;

  /// The decoder that this rank runs.
  DecoderSpec own_spec() const { return spec.shard(rank, ranks); }
  /// The quantization in a word, such as "nf4", "gptq", "Q4_K_M" or "none".
  std::string quant_name() const;
  /// Whether some of these tensors of the checkpoint, such as a tower's, are quantized.
  bool has_quantized_modules(const TensorIndex& tensors) const;
  /// The number of parameters of the text model, as transformers counts them.
  std::int64_t parameters() const;
  /// The module must exist. A fused module has the id of its first part.
  const ModulePlan& module_with(ModuleId id) const;
  /// Whether the head and the embedding are one tensor.
  bool has_tied_head() const { return modules.front().tied || modules.back().tied; }
  /// Whether they can be saved as one tensor too.
  bool saves_tied() const;
  /// The size of a module in a checkpoint that is saved by this plan.
  std::uint64_t saved_bytes(const ModulePlan& module) const;
  /// The paths of the linear modules that are not quantized. One path stands for a layer's experts
  /// if none of them is.
  std::vector<std::string> unquantized_paths() const;
  std::vector<std::string> names_kept_in_fp32() const;
  /// The tensors that saving copies as they are: those of `towers` and `mtp`.
  std::vector<const StoredTensor*> copied_tensors() const;
  /// Throws if a file of its weights has been written to since the plan was made.
  void require_unchanged_files() const;
};

/// What becomes of the modules that are quantized in the checkpoint.
enum class StoredModules {
  keep,
  /// They are dequantized, and the policy then decides as it does for an unquantized checkpoint.
  dequantize,
};

/// With null for `tensors`, the plan is for the checkpoint that the config describes.
LoadPlan make_plan(const Architecture& architecture, const TensorIndex* tensors,
                   const QuantPolicy& policy, StoredModules stored = StoredModules::keep);

}  // namespace kbit
