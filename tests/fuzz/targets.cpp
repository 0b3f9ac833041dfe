#include "fuzz/targets.h"

#include <array>
#include <future>
#include <numeric>

#include <nlohmann/json.hpp>

#include "base/random.h"
#include "engine/grammar/json_schema.h"
#include "engine/grammar/matcher.h"
#include "formats/gguf/blocks.h"
#include "formats/hub/stored_tokens.h"
#include "formats/pytorch/state_dict.h"
#include "fuzz/output_target.h"
#include "kbit/checkpoint.h"
#include "kbit/runtime.h"
#include "kbit/train.h"
#include "server/routes/responses/custom_input.h"
#include "server/routes/routes.h"
#include "support/temp_folder.h"
#include "text/jinja/template.h"
#include "train/checkpoint/checkpoints.h"
#include "train/data/dataset.h"

namespace kbit::fuzz {
namespace {

const fs::path& stored() {
  static const fs::path kFolder = fs::path(KBIT_TESTS) / "stored/v1";
  return kFolder;
}

/// A folder of links to the files of `original`, but with one file of its own.
class Variant : public test::TempFolder {
 public:
  Variant(const fs::path& original, std::string_view name, std::string_view content) {
    if (name.empty() || name.size() > 40 || name[0] == '.' ||
        name.find_first_not_of("abcdefghijklmnopqrstuvwxyz_.") != std::string_view::npos)
      throw Error("that is no file's name");
    write_file(path() / name, content);
    if (original.empty()) return;
    for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(original), {})) {
      if (file.filename() != name) fs::create_symlink(file, path() / file.filename());
    }
  }
};

template <class Options>
Options frugal() {
  Options options;
  options.device = "cpu";
  options.threads = 1;
  options.max_memory = 1 << 30;
  return options;
}

void touch(const std::vector<StoredTensor>& tensors) {
  for (const StoredTensor& tensor : tensors) {
    [[maybe_unused]] const volatile auto hash = std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()});
  }
}

void safetensors(std::string_view /*place*/, std::string_view content) {
  touch(read_safetensors(Variant({}, "file", content) / "file"));
}

void pickle(std::string_view /*place*/, std::string_view content) {
  touch(pytorch::read_state_dict(Variant({}, "file", content) / "file"));
}

void run_model(const fs::path& folder, LoadOptions options) {
  const Inspection plan = inspect(folder, options);
  if (plan.model.parameters > 1'000'000) return;
  options.max_model_len = std::min(plan.memory.context, 64);
  Model::load(folder, options).generate("Hello", {.max_tokens = 2});
}

/// One of sentence-transformers' files, where pooling.json stands for the Pooling module's config.
void embedding_config(std::string_view place, std::string_view content) {
  const Variant folder(stored() / "nf4", place, content);
  if (place != "modules.json") {
    write_file(folder / "modules.json", R"([{"type": "sentence_transformers.Transformer"},
        {"type": "sentence_transformers.Pooling", "path": "pooling"}])");
  }
  fs::create_directory(folder / "pooling");
  write_file(folder / "pooling/config.json", place == "pooling.json" ? content : "{}");
  auto options = frugal<LoadOptions>();
  options.max_model_len = 64;
  Model::load(folder.path(), options)
      .embed(std::vector<std::string>{"Hello"}, {.truncate_prompt_tokens = -1});
}

void stored_tokens(std::string_view content) {
  std::optional<hub::StoredToken> login = hub::find_stored_token(content, "hf_old");
  if (!login) throw Error("no section has the token");
  login->access_token = "hf_new";
  KBIT_CHECK(
      hub::find_stored_token(hub::replace_stored_token(content, *login), "hf_new").has_value());
}

/// A file of a quantized model or of its adapter. A config is also tried by itself.
void config(std::string_view place, std::string_view content) {
  if (place == "stored_tokens") return stored_tokens(content);
  if (place == "modules.json" || place == "pooling.json" ||
      place.find("sentence_") != std::string_view::npos)
    return embedding_config(place, content);
  auto options = frugal<LoadOptions>();
  const bool is_adapters = place.find("adapter") != std::string_view::npos;
  const Variant folder(stored() / (is_adapters ? "adamw" : "nf4"), place, content);
  if (is_adapters) options.adapter = folder.path();
  if (place == "config.json" && content.find("bitsandbytes") == std::string_view::npos)
    options.load_format = "dummy";
  run_model(is_adapters ? stored() / "nf4" : folder.path(), options);
}

void use_tokenizer(const fs::path& model) {
  const Tokenizer loaded = Tokenizer::load(model);
  std::vector<TokenId> ids =
      loaded.encode("<s> Né 123's  🙂\n\n\t漢字</s><|user|> aaaaaaaaaaaaaaaa");
  loaded.decode(ids);
  loaded.render(Conversation().add("user", "Hi</s>"));
  std::iota(ids.begin(), ids.end(), 0);
  loaded.decode(ids, false);
}

void tokenizer(std::string_view place, std::string_view content) {
  const Variant folder(stored() / "nf4", place, content);
  if (place == "tokenizer.model") {
    fs::remove(folder / "tokenizer.json");
    // Each kind of file starts in its own way.
    write_file(folder / "tokenizer_config.json",
               content.starts_with('\n') ? "{}" : R"({"tokenizer_class": "ChatGLM4Tokenizer"})");
  }
  if (place == "tekken.json") fs::remove(folder / "tokenizer.json");
  use_tokenizer(folder.path());
}

/// The blocks and the tokenizer are tried by themselves, since few inputs are a whole model.
void gguf_model(std::string_view /*place*/, std::string_view content) {
  const Variant folder({}, "model.gguf", content);
  const gguf::Reader file(folder / "model.gguf");
  for (const auto& [name, tensor] : file.tensors()) {
    touch({tensor.stored()});
    if (gguf::float_type(tensor.type)) continue;
    const auto source = gguf::quantized_source(tensor);
    std::vector<float> weights(source->rows() * source->cols());
    source->dequantize({0, source->rows()}, weights.data());
  }
  use_tokenizer(file.path());
  if (file.find("token_embd.weight") != nullptr) run_model(file.path(), frugal<LoadOptions>());
}

void jinja_template(std::string_view /*place*/, std::string_view content) {
  static const Json kChat = Json::parse(R"({"add_generation_prompt": true, "messages": [
      {"role": "system", "content": " Né\n"}, {"role": "user", "content": "Hi"},
      {"role": "assistant", "content": "<think>a</think>b", "tool_calls": [{"id": "abcdefghi",
       "type": "function", "function": {"name": "f", "arguments": {"x": [1.5, null]}}}]}],
      "tools": [{"type": "function", "function": {"name": "f", "description": "d",
       "parameters": {"type": "object", "properties": {"x": {"type": "string"}}}}}]})");
  jinja::Template(content).render({{"bos_token", "<s>"}, {"eos_token", "</s>"}}, kChat,
                                  {100'000, 1 << 20, 1 << 24});
}

void data(std::string_view place, std::string_view content) {
  static const train::ModelText kText = [] {
    const Repository model = Repository::open(stored() / "nf4");
    const auto words = text::Tokenizer::load(model, {});
    return train::ModelText{words, text::ChatFormat::load(model, words, {}), {257}};
  }();
  const Variant folder({}, place, content);
  train::DataOptions options;
  options.files = {folder / place};
  options.max_length = 200;
  options.max_bad_fraction = 1;
  train::prepare_data(options, kText);
}

/// Also walks at random: no text may be a dead end, and each that ends must be JSON.
void schema(std::string_view /*place*/, std::string_view content) {
  const grammar::Grammar language = grammar::schema_grammar(parse_json(content, "the schema"));
  grammar::Matcher matcher(language);
  Random random(content.size());
  std::string text;
  while (text.size() < 60 && !matcher.may_end()) {
    auto byte = static_cast<char>(random.bits());
    int tries = 0;
    for (; tries < 256 && !matcher.advance({&byte, 1}); ++tries) ++byte;
    if (tries == 256 && text.empty()) return;
    KBIT_CHECK(tries < 256);
    text += byte;
  }
  // Exponents beyond a double's are JSON too, but its reader refuses them.
  KBIT_CHECK(!matcher.may_end() || Json::accept(text) || text.find_first_of("eE") < text.size());
}

class AwaitedExchange final : public server::Exchange {
 public:
  void respond(server::HttpResponse response) override { status.set_value(response.status); }
  void stream(std::string /*text*/, bool is_last) override {
    if (is_last) status.set_value(200);
  }
  void keep(std::shared_ptr<const Reservation> /*memory*/) override {}
  void on_end(std::function<void()> /*callback*/) override {}

  std::promise<int> status;
};

/// The input of a custom tool is what a JSON parser reads, however the arguments are chunked.
void custom_input(std::string_view arguments) {
  const std::string whole = server::CustomInputReader().read(arguments);
  server::CustomInputReader reader;
  std::string joined;
  for (const char& byte : arguments) joined += reader.read({&byte, 1});
  KBIT_CHECK(joined == whole);
  const Json json = parse_json(arguments, "the arguments");
  if (json.size() == 1 && json.contains("input") && json["input"].is_string() &&
      dump_json(json) == arguments) {
    KBIT_CHECK(json["input"] == whole);
  }
}

/// Serves the stored model's architecture with a score head, and with random weights.
Service& classifier_service(ServeOptions options) {
  static const Variant kFolder = [] {
    Json config = read_json_object(stored() / "nf4/config.json");
    config["architectures"] = Json::array({"LlamaForSequenceClassification"});
    config.erase("quantization_config");
    return Variant(stored() / "nf4", "config.json", config.dump());
  }();
  options.load_format = "dummy";
  options.pooling.clear();
  static Service service(kFolder.path(), options);
  return service;
}

void request(std::string_view place, std::string_view content) {
  if (place == "custom_input") return custom_input(content);
  static const auto kOptions = [] {
    auto options = frugal<ServeOptions>();
    options.max_queued_seqs = 0;
    options.max_num_seqs = 4;
    options.pooling = "mean";
    return options;
  }();
  static Service language_model(stored() / "nf4", kOptions);
  Service& service = place == "classify" ? classifier_service(kOptions) : language_model;
  const std::map<std::string_view, void (*)(server::RouteContext&)> routes{
      {"chat", server::chat_completions_route},
      {"completions", server::completions_route},
      {"responses", server::responses_route},
      {"messages", server::anthropic::messages_route},
      {"count_tokens", server::anthropic::count_tokens_route},
      {"tokenize", server::tokenize_route},
      {"embeddings", server::embeddings_route},
      {"classify", server::classify_route},
      {"detokenize", server::detokenize_route}};
  if (!routes.contains(place)) return;
  service.responses().remove("", "resp_1");
  service.responses().add(
      "", {"resp_1", "{}", {R"({"role": "assistant", "content": "A"})"}, {"msg_1"}});
  const auto memory = std::make_shared<Reservation>(service.request_memory());
  const Json body = server::parse_body(content, *memory);
  const auto exchange = std::make_shared<AwaitedExchange>();
  std::future<int> status = exchange->status.get_future();
  server::RouteContext visit{service, kOptions, 0, {}, server::Fields(body), exchange, memory};
  routes.at(place)(visit);
  KBIT_CHECK(status.get() != 500);
}

/// The checksums are made to fit, unless the file is the one that lists them.
void checkpoint(std::string_view place, std::string_view content) {
  const Variant files(stored() / "adamw/checkpoint-2", place, content);
  if (place == "kbit_checkpoint.json") return void(train::find_checkpoint(files.path()));
  fs::remove(files / "kbit_checkpoint.json");
  const test::TempFolder output;
  train::Checkpoints(output.path(), 0).save(2, 0, [&](const fs::path& to) {
    fs::copy(files.path(), to);
  });

  auto options = frugal<TrainOptions>();
  options.data = {stored() / "rows.jsonl"};
  options.output_dir = output.path();
  options.resume_from_checkpoint = "";
  options.compute_dtype = "float32";
  options.max_steps = 4;
  options.per_device_train_batch_size = options.lora_r = 2;
  options.lora_target_modules = {"q_proj", "down_proj"};
  options.learning_rate = 0.02;
  options.eval_fraction = 0.25;
  options.sample_answers = 0;
  train_adapter(stored() / "nf4", options);
}

constexpr std::array<Target, 11> kTargets{{{"safetensors", safetensors},
                                           {"pickle", pickle},
                                           {"gguf", gguf_model},
                                           {"config", config},
                                           {"tokenizer", tokenizer},
                                           {"jinja", jinja_template},
                                           {"data", data},
                                           {"schema", schema},
                                           {"output", model_output},
                                           {"request", request},
                                           {"checkpoint", checkpoint}}};

}  // namespace

std::span<const Target> targets() {
  return kTargets;
}

std::string run(const Target& target, std::string_view input) {
  const size_t end = input.find('\n');
  if (end == std::string_view::npos) return "there is no first line";
  try {
    target.run(input.substr(0, end), input.substr(end + 1));
    return {};
  } catch (const Error& refusal) {
    return refusal.what();
  }
}

}  // namespace kbit::fuzz
