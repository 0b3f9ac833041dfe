#pragma once

#include <memory>
#include <optional>
#include <string>

#include "convert/gguf/vocabulary.h"
#include "convert/ollama/modelfile.h"
#include "runtime/opened_model.h"

namespace kbit {

/// The tokenizer, chat template, stop tokens and sampling of an export. It needs no weights.
class ExportedText {
 public:
  /// `context` is the length that the file declares.
  ExportedText(const OpenedModel& opened, int context);

  /// Adds these, and the model's name, to the metadata of a whole model's file.
  void describe(const std::string& name, gguf::Metadata& metadata);
  /// The Modelfile, without its file names.
  const ollama::Modelfile& modelfile() const { return modelfile_; }

 private:
  std::shared_ptr<const text::Tokenizer> tokenizer_;
  std::map<std::string, std::string> templates_;
  std::optional<GgufVocabulary> vocabulary_;
  std::vector<TokenId> end_ids_;
  ollama::Modelfile modelfile_;
};

}  // namespace kbit
