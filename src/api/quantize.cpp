#include "api/planning.h"
#include "base/clock.h"
#include "formats/output_folder.h"
#include "kbit/checkpoint.h"
#include "model/saver.h"
#include "text/chat_templates.h"

namespace kbit {
namespace {

void check_saving(const std::string& model, const std::string& output_dir,
                  const QuantizeOptions& options) {
  std::error_code absent;
  if (fs::equivalent(model, output_dir, absent)) {
    throw error("the output folder {} is the model's own", output_dir)
        .cure("choose another, since quantizing cannot be undone");
  }
  if (options.max_shard_size == 0)
    throw error("--max-shard-size is 0").cure("give a size, such as 2GB");
  if (!options.chat_template_kwargs.empty()) {
    throw error("a checkpoint has no place for --chat-template-kwargs")
        .cure("give them when running the model");
  }
  // Throws if it is no template.
  if (!options.chat_template.empty()) text::ChatTemplates::from_file(options.chat_template);
}

void require_quantized(const LoadPlan& plan) {
  if (plan.quantization) return;
  throw error("these options leave every module unquantized")
      .cure("set --quant to nf4, fp4 or int8, and skip fewer modules");
}

}  // namespace

QuantizeResult quantize(const std::string& model, const std::string& output_dir,
                        const QuantizeOptions& options) {
  const Stopwatch clock;
  check_saving(model, output_dir, options);
  const OpenedModel opened(model, options, Policy(options));
  OutputFolder output(output_dir, options.overwrite);
  if (opened.needs_download()) require_quantized(opened.plan_from_config());
  const LoadPlan plan = opened.plan();
  require_quantized(plan);

  const fs::path& folder = output.path();
  copy_companion_files(opened.repository, folder);
  if (!options.chat_template.empty()) {
    fs::remove_all(folder / "additional_chat_templates");
    write_file(folder / "chat_template.jinja", read_file(options.chat_template));
  }
  save_config(plan, opened.config, folder);
  const std::uint64_t bytes = save_weights(plan, *opened.backend, folder, options.max_shard_size);
  output.commit();
  return {bytes, clock.seconds()};
}

}  // namespace kbit
