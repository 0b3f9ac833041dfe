#pragma once

#include <string>

#include "cli/parser.h"
#include "cli/setting.h"
#include "kbit/model.h"

namespace kbit::cli {

/// MODEL and the loading options, under kbit's names and those of TRL and vLLM.
class Loading {
 public:
  /// For a command that needs only the tokenizer, the options for weights have no effect.
  enum class Scope { model, tokenizer };

  /// Adds the options to `parser`. The other members are for use after parsing.
  explicit Loading(Parser& parser, Scope scope = Scope::model);
  Loading(const Loading&) = delete;
  Loading& operator=(const Loading&) = delete;

  const std::string& name() const { return name_; }
  LoadOptions options() const;
  /// Also logs one line about the model.
  Model load_model() const;

 private:
  Options weight_options();
  Options machine_options();
  Options tokenizer_options();
  Options options_of_other_tools();
  void set_bits(int bits, const Given& given);
  std::string quant() const;

  std::string name_;
  LoadOptions options_;
  // Separate, because TRL's switches can deny one width without choosing another.
  Setting<bool> four_bits_;
  Setting<bool> eight_bits_;
  Setting<std::string> four_bit_type_;
  Setting<std::string> device_;
  bool nested_by_default_ = true;
};

}  // namespace kbit::cli
