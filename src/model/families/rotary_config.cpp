#include "model/families/rotary_config.h"

namespace kbit {

RotarySpec read_rotary(const Config& config, int head_dim, int max_positions) {
  // transformers lets the older key win where a file has both.
  const Config rope =
      config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  RotarySpec spec{.dims = head_dim,
                  .theta = rope.positive("rope_theta", config.positive("rope_theta", 10000))};
  if (head_dim % 2 != 0) throw config.bad_value("head_dim", "an even size of head");
  for (const Config* place : {&config, &rope}) {
    if (place->positive("partial_rotary_factor", 1) != 1) {
      throw place->bad_value("partial_rotary_factor", "1, since this family rotates whole heads,");
    }
  }

  const std::string type = rope.get<std::string>("rope_type")
                               .value_or(rope.get<std::string>("type").value_or("default"));
  if (type == "linear") {
    spec.scaling = LinearScaling{rope.positive("factor")};
  } else if (type == "llama3") {
    const std::string original = "original_max_position_embeddings";
    spec.scaling = Llama3Scaling{rope.positive("factor"), rope.positive("low_freq_factor"),
                                 rope.positive("high_freq_factor"),
                                 config.size(original, rope.size(original, max_positions))};
  } else if (type != "default") {
    throw error("the rotary scaling '{}' in {} is not supported", type, rope.origin())
        .cure("choose a model with default, linear or llama3 scaling");
  }
  return spec;
}

}  // namespace kbit
