// Rank 0 does all that a single process would: it reads the options and the data, schedules,
// samples, holds the whole of an adapter that is trained, and writes the files. The other ranks
// hold a share of the model, and compute with it as they are told.
//
// Ranks with consecutive numbers make one replica of the model. Only training uses more than one.
#pragma once

#include <span>
#include <vector>

#include "dist/message.h"
#include "nn/batch.h"
#include "runtime/micro_batch_runner.h"

namespace kbit::ranks {

/// What a message from rank 0 starts with.
enum class Command {
  // Between models.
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
  run_micro_batch,
  unload,
};

/// An adapter goes by the address of rank 0's share.
using AdapterId = const Adapter*;

struct CacheSettings {
  Compute compute;
  bool is_int8;
  int kv_blocks;

  bool operator==(const CacheSettings&) const = default;
};

struct MicroBatchSettings {
  Compute compute;
  train::PassLimits limits;
  /// Otherwise it only scores.
  bool learns;
  float weight;
  std::uint64_t dropout_seed;
};

void put_tensor(Message& message, const Tensor& tensor);
Tensor take_tensor(Message& message, Backend& backend);

void put_rows(Message& message, const train::PassRows& rows);
std::vector<train::Example> take_rows(Message& message);

}  // namespace kbit::ranks
