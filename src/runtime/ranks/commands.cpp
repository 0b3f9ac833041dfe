#include "runtime/ranks/commands.h"

namespace kbit::ranks {

void put_tensor(Message& message, const Tensor& tensor) {
  message.put(tensor.dtype(), tensor.rows(), tensor.cols(),
              tensor.backend().download<std::byte>(tensor));
}

Tensor take_tensor(Message& message, Backend& backend) {
  const auto dtype = message.take<DType>();
  const auto rows = message.take<std::int64_t>();
  Tensor tensor = backend.temporary(dtype, rows, message.take<std::int64_t>());
  backend.write(tensor, message.take<std::vector<std::byte>>().data());
  return tensor;
}

void put_rows(Message& message, const train::MicroBatch& rows) {
  message.put(rows.size());
  for (const train::RowGroup& group : rows) {
    message.put(group.size());
    for (const train::Example* row : group)
      message.put(row->ids, std::vector<char>(row->trained.begin(), row->trained.end()));
  }
}

std::vector<std::vector<train::Example>> take_rows(Message& message) {
  std::vector<std::vector<train::Example>> groups(message.take<size_t>());
  for (std::vector<train::Example>& group : groups) {
    group.resize(message.take<size_t>());
    for (train::Example& row : group) {
      row.ids = message.take<std::vector<TokenId>>();
      const auto trained = message.take<std::vector<char>>();
      row.trained.assign(trained.begin(), trained.end());
    }
  }
  return groups;
}

void put_outputs(Message& message, std::span<const train::Outputs> outputs) {
  message.put(outputs.size());
  for (const train::Outputs& own : outputs) message.put(own.values, own.statistics);
}

std::vector<train::Outputs> take_outputs(Message& message) {
  std::vector<train::Outputs> outputs(message.take<size_t>());
  for (train::Outputs& own : outputs) {
    own.values = message.take<std::vector<float>>();
    own.statistics = message.take<std::vector<train::TokenStatistics>>();
  }
  return outputs;
}

void put_gradients(Message& message, std::span<const train::OutputGradient> gradients) {
  message.put(gradients.size());
  for (const train::OutputGradient& own : gradients) message.put(own);
}

std::vector<train::OutputGradient> take_gradients(Message& message) {
  std::vector<train::OutputGradient> gradients(message.take<size_t>());
  for (train::OutputGradient& own : gradients) own = message.take<train::OutputGradient>();
  return gradients;
}

}  // namespace kbit::ranks
