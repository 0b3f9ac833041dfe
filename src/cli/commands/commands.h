// Each command declares its options, parses, calls the library and prints. It fails by throwing.
#pragma once

#include "cli/parser.h"

namespace kbit::cli {

struct Command {
  std::string_view name;
  std::string_view summary;
  void (*run)(Parser&);
};

std::span<const Command> commands();

void run_command(Parser& parser);
void eval_command(Parser& parser);
void inspect_command(Parser& parser);
void quantize_command(Parser& parser);
void train_command(Parser& parser);
void merge_command(Parser& parser);
void export_command(Parser& parser);
void serve_command(Parser& parser);
void tokenize_command(Parser& parser);
void bench_command(Parser& parser);
void doctor_command(Parser& parser);
void completion_command(Parser& parser);

}  // namespace kbit::cli
