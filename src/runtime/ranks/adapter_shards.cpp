#include "runtime/ranks/adapter_shards.h"

#include <algorithm>
#include <functional>

namespace kbit::ranks {
namespace {

/// The tensors of a module's adapter, which differ in the axis that is sharded.
enum class Field { a, b, weight, magnitude, bias, token_rows };

template <class Module, class Visitor>
void for_each_field(Module& module, const Visitor& visit) {
  visit(Field::weight, module.weight);
  visit(Field::bias, module.bias);
  visit(Field::token_rows, module.token_rows);
  if (!module.lora) return;
  visit(Field::a, module.lora->a);
  visit(Field::b, module.lora->b);
  visit(Field::magnitude, module.lora->magnitude);
  visit(Field::bias, module.lora->bias);
}

/// One rank's part of a tensor: ranges of its elements, and the shape that they form. May be empty.
struct TensorShard {
  std::vector<Range> runs;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
};

TensorShard shard_tensor(const Tensor& whole, Field field, ModuleId id, int parts,
                         const Shard& shard) {
  if (!whole) return {};
  const Sharding& sharding = shard.sharding_of(id);
  if (sharding.is_column_parallel() && field != Field::a && field != Field::token_rows) {
    // Each part of a fused module is sharded separately.
    const bool is_row =
        field == Field::magnitude || field == Field::bias || shard.spec_of(id).is_vector();
    const std::int64_t step = is_row ? 1 : whole.cols();
    std::vector<Range> runs;
    std::int64_t outputs = 0;
    std::int64_t first = 0;
    for (int part = 0; part < parts; ++part) {
      const ModuleId own = id.sibling(part);
      for (const Range& range : shard.ranges_of(own)) {
        runs.push_back({(first + range.first) * step, range.count * step});
        outputs += range.count;
      }
      first += shard.sharding_of(own).size();
    }
    return {runs, is_row ? 1 : outputs, is_row ? outputs : whole.cols()};
  }
  if (sharding.is_row_parallel() && (field == Field::a || field == Field::weight)) {
    const Range range = shard.range_of(id);
    TensorShard piece{{}, whole.rows(), range.count};
    for (std::int64_t row = 0; row < whole.rows(); ++row)
      piece.runs.push_back({row * whole.cols() + range.first, range.count});
    return piece;
  }
  if (sharding.is_row_parallel() && field == Field::bias && shard.rank() != 0) return {};
  return {{{0, whole.rows() * whole.cols()}}, whole.rows(), whole.cols()};
}

/// The tensor of `value` that is gathered, if any.
Tensor gathered_tensor(const Value& value, Field field, Gathered what) {
  if (what == Gathered::magnitudes) return field == Field::magnitude ? value.data : Tensor();
  return value.requires_grad() ? *value.gradient : Tensor();
}

}  // namespace

void put_shard(Message& message, const Adapter& whole, const Shard& shard) {
  message.put(whole.size());
  for (const auto& entry : whole) {
    const ModuleId id = entry.first;
    const ModuleAdapter& module = entry.second;
    const bool is_lm_head =
        id.name == ModuleName::head && shard.sharding_of(id).is_column_parallel();
    const auto first_token = static_cast<TokenId>(is_lm_head ? shard.range_of(id).first : 0);
    message.put(id, module.parts, module.tokens, first_token, module.lora.has_value());
    if (const auto& lora = module.lora) {
      const int stream = shard.sharding_of(id).is_row_parallel() ? shard.rank() : 0;
      message.put(lora->scale, lora->dropout, stream, lora->needs_magnitude);
    }
    for_each_field(module, [&](Field field, const Value& value) {
      const TensorShard piece = shard_tensor(value.data, field, id, module.parts, shard);
      message.put(piece.rows);
      if (piece.rows == 0) return;
      const std::vector<float> all = value.data.backend().download<float>(value.data);
      std::vector<float> own;
      own.reserve(piece.rows * piece.cols);
      for (const Range& run : piece.runs)
        own.insert(own.end(), all.begin() + run.first, all.begin() + run.end());
      message.put(own, value.requires_grad());
    });
  }
}

void take_shard(Message& message, Backend& backend, Adapter& local) {
  for (auto left = message.take<size_t>(); left > 0; --left) {
    ModuleAdapter& module = local[message.take<ModuleId>()];
    module.parts = message.take<int>();
    module.tokens = message.take<std::vector<TokenId>>();
    module.first_token = message.take<TokenId>();
    if (message.take<bool>()) {
      Lora& lora = module.lora ? *module.lora : module.lora.emplace();
      lora.scale = message.take<float>();
      lora.dropout = message.take<float>();
      lora.dropout_stream = message.take<int>();
      lora.needs_magnitude = message.take<bool>();
    }
    for_each_field(module, [&](Field, Value& value) {
      const auto rows = message.take<std::int64_t>();
      if (rows == 0) return;
      const auto values = message.take<std::vector<float>>();
      const bool requires_grad = message.take<bool>();
      if (value) return backend.write(value.data, values.data());
      value.data = backend.upload(values, rows);
      if (requires_grad)
        value.gradient =
            std::make_shared<Tensor>(backend.upload(std::vector<float>(values.size()), rows));
    });
  }
}

Message pack_for_gather(const Adapter& local, Gathered what) {
  Message reply;
  for (const auto& [id, module] : local) {
    for_each_field(module, [&](Field field, const Value& value) {
      const Tensor tensor = gathered_tensor(value, field, what);
      if (!tensor) return;
      reply.put(tensor.backend().download<float>(tensor));
      if (what == Gathered::gradients) tensor.backend().clear(tensor);
    });
  }
  return reply;
}

void apply_gathered(Message reply, Gathered what, const Adapter& whole, const Shard& shard) {
  for (const auto& entry : whole) {
    for_each_field(entry.second, [&](Field field, const Value& value) {
      const Tensor tensor = gathered_tensor(value, field, what);
      const TensorShard piece = shard_tensor(tensor, field, entry.first, entry.second.parts, shard);
      if (piece.rows == 0) return;
      std::vector<float> all = tensor.backend().download<float>(tensor);
      const auto theirs = reply.take<std::vector<float>>();
      KBIT_CHECK(std::ssize(theirs) == piece.rows * piece.cols);
      const float* next = theirs.data();
      for (const Range& run : piece.runs) {
        float* target = &all[run.first];
        if (what == Gathered::magnitudes) std::fill_n(target, run.count, 0.0F);
        std::transform(next, next + run.count, target, target, std::plus());
        next += run.count;
      }
      tensor.backend().write(tensor, all.data());
    });
  }
}

}  // namespace kbit::ranks
