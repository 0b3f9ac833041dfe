// The jobs that write files.
#include "python/keywords.h"
#include "python/loaded_model.h"
#include "python/results.h"
#include "python/work.h"

namespace kbit::python {
namespace {

/// `model` is a name or a LoadedModel.
nb::dict train_model(nb::handle model, const std::vector<std::string>& files,
                     const std::string& folder, const nb::dict& keywords,
                     const nb::callable& on_log) {
  const bool is_name = nb::isinstance<nb::str>(model);
  auto options = options_from<TrainOptions>(keywords, is_name ? Loading::yes : Loading::no);
  options.data = files;
  options.output_dir = folder;
  Work work;
  options.on_log = [&](const LogEntry& entry) { work.call_back([&] { on_log(to_dict(entry)); }); };
  if (is_name) {
    const auto name = nb::cast<std::string>(model);
    return to_dict(work.run([&] { return train_adapter(name, options); }));
  }
  Model& loaded = nb::cast<const LoadedModel&>(model).get();
  return to_dict(work.run([&] { return train_adapter(loaded, options); }));
}

template <class Options, auto Command>
nb::dict write_model(const std::string& model, const std::string& output,
                     const nb::dict& keywords) {
  const auto options = options_from<Options>(keywords, Loading::yes);
  return to_dict(Work().run([&] { return Command(model, output, options); }));
}

template <class Options>
std::vector<std::string> keywords_of() {
  Keywords keywords{nb::dict()};
  Options options;
  read_options(keywords, options);
  return keywords.known();
}

/// By the names of the classes in python/kbit/options.py, without those that they inherit.
nb::dict all_keywords() {
  nb::dict names;
  names["LoadOptions"] = keywords_of<LoadOptions>();
  names["GenerateOptions"] = keywords_of<GenerateOptions>();
  names["PerplexityOptions"] = keywords_of<EvalOptions>();
  names["EvaluateOptions"] = keywords_of<RowEvalOptions>();
  names["TrainOptions"] = keywords_of<TrainOptions>();
  names["QuantizeOptions"] = keywords_of<QuantizeOptions>();
  names["MergeOptions"] = keywords_of<MergeOptions>();
  names["ExportOptions"] = keywords_of<ExportOptions>();
  return names;
}

}  // namespace

void bind_commands(nb::module_& module) {
  module.def("train", train_model);
  module.def("quantize", write_model<QuantizeOptions, quantize>);
  module.def("merge", write_model<MergeOptions, merge>);
  module.def("export", write_model<ExportOptions, export_gguf>);
  module.def("keywords", all_keywords);
}

}  // namespace kbit::python
