#include "train/checkpoint/adapter_writer.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "model/digest.h"
#include "model/formats/auxiliary_files.h"
#include "model/loading/checkpoint.h"
#include "text/chat/chat_templates.h"
#include "train/report/plot.h"

namespace kbit {
namespace {

/// Returns the model's generation_config.json with `eos_token` among its EOS ids, or an empty
/// string if the model needs no change.
std::string generation_config_for(const Repository& repository, const train::ModelText& text,
                                  const std::string& eos_token) {
  const std::optional<TokenId> id = text.tokenizer->id_of(eos_token);
  if (eos_token.empty() || !id || std::ranges::count(text.end_ids, *id) > 0) return {};
  const std::optional<Config> own = find_generation_config(repository);
  Json config = own ? own->json() : generation_keys_in(read_model_config(repository));
  config["eos_token_id"] = text.end_ids;
  config["eos_token_id"].push_back(*id);
  return config.dump(2) + "\n";
}

/// Returns an id for the fine-tune, which runs share if their settings, data and base are equal.
std::string lineage_of(const train::Settings& settings, const Fingerprint& base) {
  const std::string info = Json{settings, base.matrices, base.merged_adapters}.dump();
  return fmt::format("{:016x}", mixed_with(0, std::as_bytes(std::span(info))));
}

/// Whether rows of plain text are chats that were rendered beforehand, as many data sets' are.
bool spells_out_chats(const train::Dataset& data, const train::ModelText& text) {
  constexpr size_t kExamples = 32;
  constexpr std::string_view kQuestion = "0123456789";
  if (!text.chat) return false;
  std::string prompt;
  try {
    prompt = text.chat->render(Json::array({{{"role", "user"}, {"content", kQuestion}}})).text;
  } catch (const Error&) {
    return false;
  }
  const size_t end = prompt.rfind(kQuestion);
  const std::string_view answer_opening =
      end != std::string::npos ? trim(std::string_view(prompt).substr(end + kQuestion.size())) : "";
  const auto has_opening = [&](const train::Example& example) {
    return train::preview(example, *text.tokenizer, "", "").find(answer_opening) !=
           std::string::npos;
  };
  return !answer_opening.empty() &&
         std::ranges::any_of(
             std::span(data.examples).first(std::min(kExamples, data.examples.size())),
             has_opening);
}

/// Returns the pad token of a score head, or an empty string if the tokenizer needs no change.
std::string pad_token_for(const std::optional<ScoreHead>& head, const text::Tokenizer& tokenizer) {
  // Naming an ordinary token as the pad token would change how texts are split.
  if (!head || !head->pad_token_id || head->pad_token_id == tokenizer.pipeline().pad_id ||
      !tokenizer.is_special(*head->pad_token_id))
    return {};
  return std::string(tokenizer.spelling(*head->pad_token_id));
}

/// Makes transformers' tokenizer pad with the token that the score head skips.
void set_pad_token(const fs::path& folder, const std::string& token) {
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (!fs::exists(folder / name)) continue;
    Json settings = read_json_object(folder / name);
    settings["pad_token"] = token;
    write_json_file(folder / name, settings);
  }
}

// The card shows a shell command, also when Python trains.
constexpr const char* kQuantOption = "--quant ";
constexpr const char* kSearchOption = " --quant-search";

/// See ModelCardInfo::own_quantization.
std::string own_quantization_of(const AdapterBase& base) {
  if (!base.weights || !base.checkpoint_format.empty()) return {};
  const std::string& quant = base.weights->quant;
  const bool is_searched = base.method == QuantMethod::search;
  if (!is_searched && quant != "w4a16" && quant != "fp8") return {};
  return kQuantOption + quant + (is_searched ? kSearchOption : "");
}

}  // namespace

AdapterWriter::AdapterWriter(const OpenedModel& opened, const LoadPlan& model,
                             const TrainOptions& options, const train::ModelText& text,
                             const train::TrainingData& data, const train::Settings& settings)
    : repository_(opened.repository),
      base_(opened.as_base(model)),
      is_base_multimodal_(model.family->is_wrapped),
      data_record_(data.record),
      chat_template_(data.chat_template),
      generation_config_(generation_config_for(repository_, text, options.eos_token)),
      pad_token_(pad_token_for(opened.architecture.score_head, *text.tokenizer)) {
  base_.score_head = opened.architecture.score_head;
  base_.is_for_plain_text = !data.trains_chats && options.chat_template.empty() &&
                            !spells_out_chats(data.train, text) &&
                            (!opened.adapter || opened.takes_plain_text());
  base_.lineage = opened.adapter_base.lineage;
  if (base_.lineage.empty()) base_.lineage = lineage_of(settings, base_.fingerprint);
  if (chat_template_.empty() && !options.chat_template.empty()) {
    chat_template_ = text::read_template_option(options.chat_template);
  }
  if (!opened.adapter) return;
  for (const std::string& file : opened.adapter->files()) {
    if (opened.repository.is_overlaid(file)) inherited_[file] = opened.adapter->require(file);
  }
}

void AdapterWriter::write(const PeftAdapter& adapter, const fs::path& folder) const {
  adapter.save(folder, base_);
  data_record_.write(folder);
  for (const auto& [name, path] : inherited_) {
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, read_file(path));
  }
  if (!chat_template_.empty()) {
    fs::remove_all(folder / "additional_chat_templates");
    write_file(folder / "chat_template.jinja", chat_template_);
  }
  if (!generation_config_.empty())
    write_file(folder / "generation_config.json", generation_config_);
}

void AdapterWriter::write_whole(const PeftAdapter& adapter, const fs::path& folder) const {
  copy_auxiliary_files(repository_, folder);
  write(adapter, folder);
  if (!pad_token_.empty()) set_pad_token(folder, pad_token_);
}

void AdapterWriter::finish(const PeftAdapter& adapter, const train::RunState& state,
                           const fs::path& folder, train::ModelCardInfo info) const {
  fs::remove(folder / kAdapterWeightsFile);
  adapter.save(folder, base_);
  state.write_trainer_state(folder);
  info.base_model = base_.name;
  info.own_quantization = own_quantization_of(base_);
  info.is_for_plain_text = base_.is_for_plain_text;
  info.is_base_multimodal = is_base_multimodal_;
  info.score_head = base_.score_head;
  const train::RunCurves curves{.max_steps = state.step, .history = state.history};
  write_file(folder / train::kPlotFile,
             train::plot_svg(train::method_report(info.method), {&curves, 1}));
  write_file(folder / "README.md", train::signed_card(train::model_card(info, state)));
}

}  // namespace kbit
