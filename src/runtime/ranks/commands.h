// The protocol of tensor and data parallelism. Rank 0 is the driver, and does all that a single
// process would: it reads the options and the data, schedules, samples, holds the unsharded adapter
// in training, and writes the files. The other ranks are workers, which hold a shard of the model
// and run the driver's commands on it.
//
// Consecutive ranks form one replica of the model. Only training uses more than one replica.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "dist/message.h"
#include "nn/batch.h"
#include "runtime/micro_batch_runner.h"

namespace kbit::ranks {

/// The first value of every message from the driver.
enum class Command {
  // Between models.
  list_gpus,
  open_device,
  load,
  quit,
  // While a model is loaded.
  forward,
  logits,
  token_losses,
  set_adapter,
  drop_adapter,
  gather_adapter,
  load_teacher,
  forward_micro_batch,
  backward_micro_batch,
  start_sampling,
  continue_sampling,
  end_sampling,
  unload,
};

/// An adapter's id is the address that the driver's batches name it by. Null is the base model.
using AdapterId = const Adapter*;

struct MicroBatchSettings {
  Compute compute;
  train::MicroBatchLimits limits;
  /// Its adapter is an AdapterId.
  train::PassSettings pass;
  std::optional<std::uint64_t> dropout_seed;
};

void put_tensor(Message& message, const Tensor& tensor);
Tensor take_tensor(Message& message, Backend& backend);

void put_rows(Message& message, const train::MicroBatch& rows);
/// Returns the examples of each group.
std::vector<std::vector<train::Example>> take_rows(Message& message);

void put_outputs(Message& message, std::span<const train::Outputs> outputs);
std::vector<train::Outputs> take_outputs(Message& message);

void put_gradients(Message& message, std::span<const train::OutputGradient> gradients);
std::vector<train::OutputGradient> take_gradients(Message& message);

}  // namespace kbit::ranks
