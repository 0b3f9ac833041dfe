#include "nn/blocks/mlp.h"

#include "nn/block.h"

namespace kbit {
namespace {

class Mlp final : public Block {
 public:
  Mlp(const MlpSpec& spec, const BuildContext& context)
      : spec_(spec),
        norm_(context.norm(MlpSpec::kNorm)),
        up_(context.linear({MlpSpec::kGate, MlpSpec::kUp})),
        down_(context.linear({MlpSpec::kDown})),
        residual_(context, MlpSpec::kOutputNorm) {}

  Value forward(const Value& x, const ForwardContext& /*context*/,
                const Mode& mode) const override {
    const Value hidden =
        up_(x, mode, {.norm = &norm_, .activation = spec_.activation, .gated = spec_.gated});
    return residual_(x, down_(hidden, mode, {.residual = residual_.fused(x)}), mode);
  }

 private:
  MlpSpec spec_;
  Normalization norm_;
  Linear up_;
  Linear down_;
  Residual residual_;
};

}  // namespace

void MlpSpec::list_projections(ModuleList& list, ModuleName gate, ModuleName up, ModuleName down,
                               int outer) const {
  const Partition inner{width};
  if (gated) {
    list.column_parallel({{gate, inner}, {up, inner}}, bias, outer);
  } else {
    list.column_parallel({{up, inner}}, bias, outer);
  }
  list.row_parallel(down, inner, bias, outer);
}

void MlpSpec::list_modules(ModuleList& list) const {
  list.norm(kNorm, list.decoder.hidden_size);
  list_projections(list, kGate, kUp, kDown);
  list.output_norm(kOutputNorm);
}

BlockCost MlpSpec::cost(const DecoderSpec& decoder) const {
  const std::int64_t gate_up = std::int64_t{gated ? 2 : 1} * width;
  return {.widest = width,
          .saved = gate_up + width,
          .backward_peak = 2 * (gate_up + width),
          .projections = 3,
          .projection_outputs = gate_up + decoder.hidden_size,
          .unfused_inputs = decoder.hidden_size};
}

void MlpSpec::shard(int rank, int ranks) {
  width = static_cast<int>(Partition{width}.range(rank, ranks).count);
}

std::unique_ptr<Block> MlpSpec::build(const BuildContext& context) const {
  return std::make_unique<Mlp>(*this, context);
}

}  // namespace kbit
