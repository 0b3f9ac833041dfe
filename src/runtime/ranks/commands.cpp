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
  for (const train::Example* row : rows)
    message.put(row->ids, std::vector<char>(row->trained.begin(), row->trained.end()));
}

std::vector<train::Example> take_rows(Message& message) {
  std::vector<train::Example> rows(message.take<size_t>());
  for (train::Example& row : rows) {
    row.ids = message.take<std::vector<TokenId>>();
    const auto trained = message.take<std::vector<char>>();
    row.trained.assign(trained.begin(), trained.end());
  }
  return rows;
}

}  // namespace kbit::ranks
