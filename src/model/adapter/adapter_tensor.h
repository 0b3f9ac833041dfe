// The tensors of an adapter: their names, and their layout in PEFT's files.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/range.h"
#include "formats/repository.h"
#include "kbit/tokenizer.h"
#include "model/adapter/sites.h"

namespace kbit {

inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

/// One tensor of the file. In memory it is float32, in the layout of ModuleAdapter. A stack has its
/// experts' matrices one below the other.
struct AdapterTensor {
  enum class Kind { a, b, b_bias, magnitude, weight, bias, token_rows };

  /// `wrapper` is the module that PEFT puts between the site's path and the tensor, if any.
  AdapterTensor(Site owner, Kind what, int lora_rank = 0, std::string_view wrapper = "");

  /// The rows of some tokens, in the embedding or the head.
  AdapterTensor(Site owner, std::vector<TokenId> ids);

  bool is_lora() const { return kind < Kind::weight; }
  std::int64_t size() const { return rows * cols; }
  std::vector<std::int64_t> stored_shape() const;

  /// Throws if `tensor` has another shape, or no floating-point type.
  void check(const StoredTensor& tensor) const;
  /// The values of a tensor that passed `check`. Throws unless they are finite.
  std::vector<float> from_stored(const StoredTensor& tensor) const;
  /// The values of one of `bands()`.
  std::vector<float> from_stored(const StoredTensor& tensor, Range band) const;
  /// The rows in pieces, so that a whole embedding or head needs no second copy in memory.
  std::vector<Range> bands() const;
  std::vector<float> to_stored(std::vector<float> values) const;
  /// A hash of a sample of the stored values, rounded to bfloat16 so that a bfloat16 copy hashes
  /// alike.
  std::uint64_t digest() const;

  Site site;
  Kind kind;
  int rank;
  std::string name;
  std::int64_t rows = 1;
  std::int64_t cols = 0;
  /// The LoRA scale (alpha / r), for all the kinds of tensor that belong to an update.
  float scale = 1;
  /// Whether it is a copy of one of the base's own tensors, which training leaves alone.
  bool is_frozen = false;
  /// Whether a resized base has been given this very tensor, so that the adapter only saves it.
  bool is_in_base = false;
  /// The other module of a tied pair, if that gets this weight too.
  std::optional<ModuleId> tied_module;
  /// For Kind::token_rows. If training has added tokens, `stored` has the rows of the first ones.
  std::vector<TokenId> tokens;
  /// Absent in a fresh adapter.
  std::optional<StoredTensor> stored;
};

/// The transpose of a matrix of `rows` rows.
std::vector<float> transposed_values(const std::vector<float>& values, size_t rows);

/// From adapter_model.safetensors, or else from adapter_model.bin.
TensorIndex read_adapter_tensors(const Repository& adapter);

}  // namespace kbit
