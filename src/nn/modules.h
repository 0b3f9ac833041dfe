// The pieces that hold weights. Each applies whatever the adapter says of it.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "base/files.h"
#include "nn/adapter.h"
#include "ops/ops.h"

namespace kbit {

/// A table that stays in its file.
struct EmbeddingFile {
  std::shared_ptr<const MappedFile> file;
  HostMatrix rows;
};

/// A decoder's weights on their device.
struct Parameters {
  std::map<ModuleId, Weights> matrices;
  std::map<ModuleId, Norm> norms;
  std::map<ModuleId, Tensor> embeddings;
  /// For some of `tables`.
  std::map<ModuleId, EmbeddingFile> embedding_files;
  /// Those that hold the rest. Set by the decoder.
  Group* ranks = nullptr;

  /// Null unless several ranks divide the module's inputs, so that their results must be added.
  Group* row_parallel_ranks(ModuleId module) const;
};

/// Computes what Lora keeps for its forward pass. Defined in adapter.cpp.
void refresh_adapter(Adapter& adapter, const Parameters& parameters);

/// Is shown what a group of matrices multiplies, with the first of them.
using InputObserver = std::function<void(ModuleId, const Tensor& input)>;

/// How a pass runs.
struct Mode {
  Tape& tape;
  /// May be null.
  const Adapter* adapter = nullptr;
  /// Without one there is no dropout.
  std::optional<std::uint64_t> dropout_seed;
  /// Empty, unless rows differ in their adapters. Then `adapter` is null, and the tape is off.
  std::span<const AdapterSegment> segments;
  /// May be null.
  const InputObserver* observer = nullptr;

  /// For rows that have these adapters.
  static Mode of(Tape& tape, std::span<const AdapterSegment> segments);
  const ModuleAdapter* adapter_of(ModuleId module) const;
  /// Whether the adapter of any row changes the module.
  bool adapts(ModuleId module) const;
  Mode on(Tape& other) const { return {other, adapter, dropout_seed}; }

  /// For what cannot take several adapters at once: joins the results of `compute(segment, its
  /// mode)`.
  template <class Function>
  Value per_segment(const Function& compute) const {
    std::vector<Value> parts;
    parts.reserve(segments.size());
    for (const AdapterSegment& segment : segments)
      parts.push_back(compute(segment, Mode{tape, segment.adapter}));
    return ops::concat_rows(tape, parts);
  }
};

/// A segment's share of `x`, which may be absent.
inline Value rows_of(const Value& x, const AdapterSegment& segment) {
  return x ? Value{x.data.slice(segment.first_row, segment.rows)} : x;
}

class Embedding {
 public:
  Embedding(const Parameters& parameters, ModuleId id);

  Value operator()(const Tensor& indices, const Mode& mode) const;

 private:
  Value base_rows(Tape& tape, const Tensor& indices) const;

  ModuleId id_;
  Tensor table_;
  /// Null unless the table is read from its file.
  const EmbeddingFile* file_ = nullptr;
};

class Normalization {
 public:
  /// It is absent if the model has no such module.
  Normalization(const DecoderSpec& spec, const Parameters& parameters, ModuleId id);

  explicit operator bool() const { return static_cast<bool>(norm_.weight); }
  Value operator()(const Value& x, const Mode& mode) const;

  const Norm& frozen() const { return norm_; }
  bool is_adapted(const Mode& mode) const { return mode.adapts(id_); }
  /// An adapted norm is this one, with a weight of ones, times `weight`.
  Norm unweighted() const;
  Value weight(const Mode& mode) const;

 private:
  ModuleId id_;
  float weight_offset_;
  Norm norm_;
};

/// One or more projections of the same input, however each is stored.
class Linear {
 public:
  /// As LinearOptions.
  struct Steps {
    const Normalization* norm = nullptr;
    Activation activation = Activation::none;
    bool gated = false;
    float softcap = 0;
    Value residual;
  };

  /// Takes those of the `roles` that the model has.
  Linear(const Parameters& parameters, std::initializer_list<Role> roles, int layer,
         int expert = -1);

  Value operator()(const Value& x, const Mode& mode, const Steps& steps) const;

  const std::vector<Weights>& frozen() const { return parts_; }
  /// `x` as those matrices take it.
  Value input_for_frozen(Tape& tape, const Value& x) const;
  bool is_adapted(const Mode& mode) const;

 private:
  /// Plain LoRA adds to the products of the whole group.
  struct PlainTerms {
    std::array<ops::LoraTerm, 3> terms;
    size_t count = 0;
    std::int64_t rank = 0;

    std::span<const ops::LoraTerm> all() const { return {terms.data(), count}; }
  };

  /// Nothing if the adapter does more than that.
  std::optional<PlainTerms> plain_terms(const Mode& mode) const;
  /// Sets `updates_`, unless some row's adapter is not packed.
  bool gather_updates(const Mode& mode, std::int64_t rows) const;
  Value products(const Value& x, const Mode& mode, const std::optional<PlainTerms>& plain) const;
  Value adapted_product(const Value& x, const Mode& mode, size_t first,
                        const ModuleAdapter& own) const;

  std::vector<ModuleId> ids_;
  std::vector<Weights> parts_;
  /// Null unless the matrix needs ops::with_shared_int8_scale.
  Group* scale_sharers_ = nullptr;
  /// Kept between passes, so that decoding allocates nothing.
  mutable std::vector<LoraSegment> updates_;
};

}  // namespace kbit
