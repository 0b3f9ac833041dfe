// Binds the methods of a loaded model.
#include "python/keywords.h"
#include "python/loaded_model.h"
#include "python/results.h"
#include "python/rewards.h"
#include "python/work.h"

namespace kbit::python {
namespace {

using Texts = std::vector<std::string>;

LoadedModel load_model(const std::string& name, const nb::dict& keywords) {
  const auto options = options_from<LoadOptions>(keywords);
  return LoadedModel(Work().run([&] { return Model::load(name, options); }));
}

LoadedModel with_adapter(const LoadedModel& self, const std::string& adapter) {
  return LoadedModel(Work().run([&] { return self.get().with_adapter(adapter); }));
}

std::vector<Conversation> conversations_of(const Texts& jsons) {
  std::vector<Conversation> chats;
  chats.reserve(jsons.size());
  for (const std::string& json : jsons) chats.push_back(Conversation::from_json(json));
  return chats;
}

/// If `are_chats`, each prompt is a conversation as JSON.
nb::list generate_all(const LoadedModel& self, const Texts& prompts, bool are_chats, int n,
                      const nb::dict& keywords) {
  auto options = options_from<GenerateOptions>(keywords);
  options.n = n;
  return to_list(Work().run([&] {
    if (!are_chats) return self.get().generate_batch(prompts, options);
    return self.get().chat_batch(conversations_of(prompts), options);
  }));
}

/// If `are_chats`, each input is a conversation as JSON.
nb::list classify_all(const LoadedModel& self, const Texts& inputs, bool are_chats) {
  return to_list(Work().run([&] {
    return are_chats ? self.get().classify(conversations_of(inputs)) : self.get().classify(inputs);
  }));
}

nb::dict stream_one(const LoadedModel& self, const std::string& prompt, bool is_chat,
                    const nb::dict& keywords, const nb::callable& on_text,
                    const nb::callable& poll) {
  const auto options = options_from<GenerateOptions>(keywords);
  Work work(poll);
  const auto pass_on = [&](std::string_view piece) { work.call_back([&] { on_text(piece); }); };
  return to_dict(work.run([&] {
    return is_chat ? self.get().chat(Conversation::from_json(prompt), options, pass_on)
                   : self.get().generate(prompt, options, pass_on);
  }));
}

nb::ndarray<nb::numpy, float> matrix_of(std::vector<float> all, size_t rows) {
  using Floats = std::vector<float>;
  auto* values = new Floats(std::move(all));
  const nb::capsule owner(values, [](void* p) noexcept { delete static_cast<Floats*>(p); });
  return {values->data(), {rows, rows > 0 ? values->size() / rows : 0}, owner};
}

nb::ndarray<nb::numpy, float> logits_of(const LoadedModel& self, const std::vector<TokenId>& ids) {
  return matrix_of(Work().run([&] { return self.get().logits(ids); }), ids.size());
}

nb::ndarray<nb::numpy, float> embed_all(const LoadedModel& self, const Texts& texts,
                                        const nb::dict& keywords) {
  const auto options = options_from<EmbedOptions>(keywords);
  std::vector<float> all;
  for (const auto& row : Work().run([&] { return self.get().embed(texts, options); }))
    all.insert(all.end(), row.begin(), row.end());
  return matrix_of(std::move(all), texts.size());
}

nb::dict score_text(const LoadedModel& self, std::string_view text, const nb::dict& keywords) {
  const auto options = options_from<EvalOptions>(keywords);
  return to_dict(Work().run([&] { return self.get().evaluate(text, options); }));
}

nb::dict score_rows(const LoadedModel& self, const Texts& files, const nb::dict& keywords,
                    const nb::list& functions) {
  auto options = options_from<RowEvalOptions>(keywords);
  options.data = files;
  Work work;
  add_reward_functions(options, functions, work);
  return to_dict(work.run([&] { return evaluate_rows(self.get(), options); }));
}

std::vector<TokenId> encode_text(const LoadedModel& self, std::string_view text,
                                 bool adds_special) {
  return Work().run([&] { return self.get().tokenizer().encode(text, adds_special); });
}

std::string decode_ids(const LoadedModel& self, const std::vector<TokenId>& ids,
                       bool skips_special) {
  return Work().run([&] { return self.get().tokenizer().decode(ids, skips_special); });
}

}  // namespace

void bind_model(nb::module_& module) {
  nb::class_<LoadedModel>(module, "Model")
      .def("info", [](const LoadedModel& self) { return to_dict(self.get().info()); })
      .def("with_adapter", with_adapter)
      .def("generate", generate_all)
      .def("stream", stream_one)
      .def("classify", classify_all)
      .def("embed", embed_all)
      .def("logits", logits_of)
      .def("score_text", score_text)
      .def("score_rows", score_rows)
      .def("encode", encode_text)
      .def("decode", decode_ids);
  module.def("load", load_model);
}

}  // namespace kbit::python
