// A checkpoint format says which tensors hold a quantized module, and how its codes and scales lie
// in them. What those mean is a QuantScheme, which is all that a back end sees.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "formats/repository.h"
#include "model/formats/quant_config.h"
#include "model/formats/stored_matrix.h"
#include "model/formats/tensor_claims.h"

namespace kbit {

struct DecoderSpec;
struct Family;
struct ModulePlan;

/// One checkpoint's format, with the settings of its `quantization_config`. The constructor refuses
/// what kbit does not implement, before any weights are downloaded.
///
/// A ModulePlan that is passed here has its `spec`, `parts`, `name` and `path`. It is a linear
/// module or an embedding.
class CheckpointFormat {
 public:
  virtual ~CheckpointFormat() = default;

  /// The name in summaries and messages, such as "gptq" or "Q4_K_M".
  virtual std::string name() const = 0;
  /// A module is quantized if there is a tensor with its name and one of these endings, such as
  /// ".qweight".
  virtual std::span<const std::string_view> marker_suffixes() const = 0;
  /// Claims and checks the tensors of a quantized module, apart from its bias. `name` is the
  /// module's own, or that of the module that it is tied to.
  virtual std::shared_ptr<const StoredMatrix> claim(TensorClaims& claims, const std::string& name,
                                                    const ModulePlan& module) const = 0;
  /// The type that the config alone implies for a module, or nothing if it is left unquantized.
  /// This is for plans without tensors: before a download, and with dummy weights. It is asked only
  /// about linear modules that `quant_config` does not skip.
  virtual std::optional<StoredType> declared_type(const ModulePlan& module) const = 0;

  /// Rewrites the index before anything is claimed: splits quantized stacks into views with the
  /// names of their experts' modules, and drops tensors that do not describe weights.
  virtual void normalize(TensorIndex& /*tensors*/, const Family& /*family*/,
                         const DecoderSpec& /*spec*/) const {}
  /// The config in the terms of kbit's own quantizers, which only formats that kbit writes have.
  virtual QuantConfig quant_config() const;
  /// Whether the quantizer has moved channel scales between the matrices and the norms, as AWQ
  /// does. An adapter then does not carry over between this checkpoint and the original model.
  virtual bool has_folded_scales() const { return false; }

  /// Whether the module `name` is quantized.
  bool is_quantized(const TensorIndex& tensors, const std::string& name) const;
  bool has_quantized_modules(const TensorIndex& tensors) const;
};

/// The keys of config.json, or of its `text_config`, that may declare a format. compressed-tensors
/// first used the second.
inline constexpr std::array kQuantizationKeys{"quantization_config", "compression_config"};

/// The format that config.json declares or, failing that, an older file beside it. Null if there is
/// none. Throws if it is not supported. `repository` may be null.
std::shared_ptr<const CheckpointFormat> find_checkpoint_format(const Config& config,
                                                               const Repository* repository);

}  // namespace kbit
