#include "train/online/policy_snapshot.h"

#include <map>
#include <string>

#include "base/error.h"
#include "base/interrupt.h"
#include "formats/safetensors.h"

namespace kbit::train {

PolicySnapshot::PolicySnapshot(const PeftAdapter& adapter) : adapter_(adapter) {
  for (const NamedParameter& parameter : adapter.parameters()) {
    const Tensor& data = parameter.value.data;
    values_.push_back(data.backend().download<std::byte>(data));
  }
}

PolicySnapshot::PolicySnapshot(const PeftAdapter& adapter, const fs::path& file)
    : adapter_(adapter) {
  std::map<std::string, StoredTensor> tensors;
  for (const StoredTensor& tensor : read_safetensors(file)) tensors[tensor.name] = tensor;
  for (const NamedParameter& parameter : adapter.parameters()) {
    const Tensor& data = parameter.value.data;
    const StoredTensor& stored = tensors[parameter.name];
    if (stored.dtype != data.dtype() || stored.shape != std::vector{data.rows(), data.cols()}) {
      throw error("{} has no values for {}", file.string(), parameter.name)
          .cure("resume from another checkpoint");
    }
    values_.emplace_back(stored.bytes.begin(), stored.bytes.end());
  }
}

void PolicySnapshot::save(const fs::path& file) const {
  std::vector<TensorHeader> headers;
  for (const NamedParameter& parameter : adapter_.parameters()) {
    const Tensor& data = parameter.value.data;
    headers.push_back({parameter.name, data.dtype(), {data.rows(), data.cols()}});
  }
  SafetensorsWriter writer(file, headers);
  for (const std::vector<std::byte>& bytes : values_) writer.write(bytes);
  writer.commit();
}

void PolicySnapshot::apply_during(Decoder& decoder, const std::function<void()>& work) const {
  const PolicySnapshot current(adapter_);
  try {
    apply(decoder);
    work();
  } catch (...) {
    current.apply(decoder);
    throw;
  }
  current.apply(decoder);
}

void PolicySnapshot::apply(Decoder& decoder) const {
  const InterruptHold hold;
  for (size_t i = 0; i < values_.size(); ++i) {
    const Tensor& data = adapter_.parameters()[i].value.data;
    data.backend().write(data, values_[i].data());
  }
  decoder.prepare(adapter_.modules());
}

}  // namespace kbit::train
