// The tensors of a GGUF file: a whole model's, or an adapter's alone.
#pragma once

#include <set>
#include <utility>
#include <vector>

#include "convert/gguf/file_types.h"
#include "convert/merge/merger.h"
#include "model/gguf/layout.h"
#include "model/gguf/model_file.h"

namespace kbit {

class Calibrator;

/// The constructors do all the checks that need no base weights.
class GgufWeights {
 public:
  virtual ~GgufWeights() = default;

  const std::vector<gguf::TensorInfo>& tensors() const { return tensors_; }
  /// Writes the tensors' data in the order of `tensors()`.
  virtual MergeMetrics write(gguf::Writer& writer, Merger& merger) const = 0;

 protected:
  void add(gguf::TensorInfo tensor) { tensors_.push_back(std::move(tensor)); }

 private:
  std::vector<gguf::TensorInfo> tensors_;
};

class GgufModel final : public GgufWeights {
 public:
  /// `layout` must outlive this object.
  GgufModel(const GgufLayout& layout, const GgufFileType& type);
  /// Writes `base` again with the weights of `merger`. Without a `type`, each tensor keeps its own.
  /// A tensor that keeps its type also keeps its scales, and is copied if it has no update. `base`
  /// must outlive this object.
  GgufModel(const GgufModelFile& base, const GgufFileType* type, Merger& merger);

  /// The matrices that calibration can improve.
  std::vector<ModuleId> quantized_matrices() const;
  /// `calibrator` must cover `quantized_matrices()`, and outlive this object.
  void calibrate_with(Calibrator& calibrator) { calibrator_ = &calibrator; }
  MergeMetrics write(gguf::Writer& writer, Merger& merger) const override;

 private:
  void list_tensors();
  /// Whether tensor number `index` has the type that it has in the base's file.
  bool keeps_type(size_t index) const;

  Calibrator* calibrator_ = nullptr;
  const GgufLayout& layout_;
  std::vector<gguf::Type> types_;
  /// May be null.
  const GgufModelFile* base_ = nullptr;
  /// The modules whose weights are those in the base's file.
  std::set<ModuleId> untouched_;
};

class GgufAdapter final : public GgufWeights {
 public:
  /// llama.cpp will scale each LoRA update by `alpha` / rank.
  GgufAdapter(const LoadPlan& plan, const GgufLayout& layout, const AdapterPlan& adapter,
              gguf::Type type, float alpha);

  MergeMetrics write(gguf::Writer& writer, Merger& merger) const override;

 private:
  gguf::Type type_;
  float alpha_;
  /// The adapted tensors, each with the highest rank among its sources.
  std::vector<std::pair<GgufTensor, int>> adapted_;
};

}  // namespace kbit
