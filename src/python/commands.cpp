// Binds the functions that take a model's name.
#include "python/keywords.h"
#include "python/loaded_model.h"
#include "python/results.h"
#include "python/rewards.h"
#include "python/work.h"

namespace kbit::python {
namespace {

/// A loaded model keeps the options that it was loaded with.
void refuse_loading_options(const options::Reader& reader) {
  LoadOptions unused;
  for (const options::Group& group : options::table_of(unused)) {
    for (const options::Option& option : group.rows) {
      const options::Given* given = reader.given(option.name);
      if (given == nullptr || option.value.support != options::Support::supported) continue;
      throw options::UnknownOption("the model is loaded already",
                                   fmt::format("give {} to kbit.load", given->name));
    }
  }
  for (const char* name : {"bf16", "fp16"}) reader.note_unused(name, "on a loaded model");
}

/// `model` is a name or a LoadedModel. Unless `preview` is negative, this is a dry run that shows
/// so many examples.
nb::dict train_model(nb::handle model, const std::vector<std::string>& files,
                     const std::string& folder, const nb::dict& keywords, const nb::list& functions,
                     const nb::callable& on_log, int preview) {
  const bool is_name = nb::isinstance<nb::str>(model);
  TrainOptions options;
  options::Reader reader(options::table_of(options));
  read_keywords(reader, keywords);
  if (!is_name) refuse_loading_options(reader);
  options.data = files;
  options.output_dir = folder;
  Work work;
  add_reward_functions(options, functions, work);
  options.on_log = [&](const LogEntry& entry) {
    bool stops = false;
    work.call_back([&] { stops = nb::cast<bool>(on_log(to_dict(entry))); });
    if (stops) throw StopTraining();
  };
  if (is_name) {
    const auto name = nb::cast<std::string>(model);
    if (preview >= 0)
      return to_dict(work.run([&] { return preview_training(name, options, preview); }));
    return to_dict(work.run([&] { return train_adapter(name, options); }));
  }
  Model& loaded = nb::cast<const LoadedModel&>(model).get();
  if (preview >= 0)
    return to_dict(work.run([&] { return preview_training(loaded, options, preview); }));
  return to_dict(work.run([&] { return train_adapter(loaded, options); }));
}

nb::list compare_models(const std::vector<std::string>& models,
                        const std::vector<std::string>& files, const nb::dict& keywords,
                        const nb::list& functions) {
  RowEvalOptions options;
  options::Reader reader(options::comparison_table(options));
  read_keywords(reader, keywords);
  options.data = files;
  Work work;
  add_reward_functions(options, functions, work);
  return to_list(work.run([&] { return compare_on_rows(models, options); }));
}

template <class Options, auto Command>
nb::dict write_model(const std::string& model, const std::string& output,
                     const nb::dict& keywords) {
  const auto options = options_from<Options>(keywords);
  return to_dict(Work().run([&] { return Command(model, output, options); }));
}

}  // namespace

void bind_commands(nb::module_& module) {
  module.def("train", train_model);
  module.def("compare", compare_models);
  module.def("quantize", write_model<QuantizeOptions, quantize>);
  module.def("merge", write_model<MergeOptions, merge>);
  module.def("export", write_model<ExportOptions, export_gguf>);
  module.def("keyword_types", keyword_types);
}

}  // namespace kbit::python
