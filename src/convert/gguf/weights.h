// The tensors of a GGUF file: a whole model's, or an adapter's alone.
#pragma once

#include <vector>

#include "convert/gguf/file_types.h"
#include "convert/gguf/layout.h"
#include "convert/merge/merger.h"

namespace kbit {

class Calibrator;

/// Making one finds whatever can be wrong without reading the base's weights.
class GgufWeights {
 public:
  virtual ~GgufWeights() = default;

  const std::vector<gguf::TensorInfo>& tensors() const { return tensors_; }
  /// Writes them in that order.
  virtual MergeMetrics write(gguf::Writer& writer, Merger& merger) const = 0;

 protected:
  void add(gguf::TensorInfo tensor) { tensors_.push_back(std::move(tensor)); }

 private:
  std::vector<gguf::TensorInfo> tensors_;
};

class GgufModel final : public GgufWeights {
 public:
  GgufModel(const LoadPlan& plan, const GgufArchitecture& architecture, const GgufFileType& type);

  /// The matrices that calibration can improve.
  std::vector<ModuleId> quantized_matrices() const;
  /// It must know of those, and outlive this.
  void calibrate_with(Calibrator& calibrator) { calibrator_ = &calibrator; }
  MergeMetrics write(gguf::Writer& writer, Merger& merger) const override;

 private:
  Calibrator* calibrator_ = nullptr;
  DecoderSpec spec_;
  /// What the rotary frequencies are divided by. They come first.
  std::vector<std::vector<float>> rope_divisors_;
  std::vector<GgufModule> layout_;
  std::vector<gguf::Type> types_;
};

class GgufAdapter final : public GgufWeights {
 public:
  /// llama.cpp will scale each product by `alpha` over its rank.
  GgufAdapter(const LoadPlan& plan, const GgufArchitecture& architecture,
              const AdapterPlan& adapter, gguf::Type type, float alpha);

  MergeMetrics write(gguf::Writer& writer, Merger& merger) const override;

 private:
  gguf::Type type_;
  float alpha_;
  /// The adapted modules, each with the highest rank among its slices.
  std::vector<std::pair<GgufModule, int>> modules_;
};

}  // namespace kbit
