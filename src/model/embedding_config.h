// How a model turns a text into an embedding, as sentence-transformers' files describe it:
// modules.json lists a Transformer, a Pooling and perhaps a Normalize module, each with a config.
#pragma once

#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/repository.h"
#include "nn/pooling.h"

namespace kbit {

inline constexpr const char* kModulesFile = "modules.json";

/// Whether the repository has a modules.json that lists a Pooling module.
bool has_pooling_module(const Repository& repository);
/// Whether a file is one of sentence-transformers' own, in its usual place.
bool is_embedding_config_file(std::string_view file);
/// Parses a value of `--pooling`. An empty one gives nothing.
std::optional<Pooling::Mode> pooling_mode_named(std::string_view name);

struct EmbeddingConfig {
  /// Gives the defaults if there is no Pooling module. Throws if a module or a setting would change
  /// the embedding in a way that kbit does not implement.
  static EmbeddingConfig read(const Repository& repository);

  /// The files that it was read from.
  std::vector<std::string> files;
  /// Absent if there are none.
  std::optional<Pooling::Mode> mode;
  /// Whether a mean includes the prompt's tokens.
  bool includes_prompt = true;
  bool normalizes = true;
  /// Embeddings are cut to so many dimensions, after they have been normalized.
  std::optional<int> truncate_dim;

  std::map<std::string, std::string> prompts;
  std::string default_prompt;
  /// Whether a text goes through the chat template as a user's message, with its prompt as the
  /// system message.
  bool uses_chat_template = false;
  bool add_generation_prompt = false;
  int max_tokens = std::numeric_limits<int>::max();
  std::string truncation_side = "right";
};

}  // namespace kbit
