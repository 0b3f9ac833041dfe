// The entries of Axolotl's `datasets`. An entry's `type` chooses how its rows become text.
#include <algorithm>
#include <map>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/config/tools.h"

namespace kbit::cli::keys {
namespace {

/// The Jinja expression for each field of a Python format string.
using FormatFields = std::map<std::string, std::string, std::less<>>;

/// A prompt as Axolotl's instruction types build it, from Python format strings.
struct InstructionFormat {
  std::string_view system;
  std::string_view with_input;
  std::string_view without_input;
};

/// Turns a Python format string into a Jinja template, in which its text cannot act as a tag.
std::string jinja_of_format(std::string_view format, const FormatFields& fields,
                            const ConfigKey& key) {
  std::string jinja;
  std::string text;
  const auto flush = [&] {
    if (!text.empty()) jinja += "{{ " + jinja_string(text) + " }}";
    text.clear();
  };
  for (size_t i = 0; i < format.size(); ++i) {
    const std::string_view rest = format.substr(i);
    if (rest.starts_with("{{") || rest.starts_with("}}")) ++i;
    if (rest.starts_with("{{") || !rest.starts_with('{')) {
      text += rest.front();
      continue;
    }
    const std::string_view name = rest.substr(1, rest.find('}') - 1);
    const auto field = fields.find(name);
    if (field == fields.end()) {
      throw options::UsageError(fmt::format("{} has the unknown field {{{}}}", key.origin(), name),
                                "write two braces for one that is text");
    }
    flush();
    jinja += "{{ " + field->second + " }}";
    i += name.size() + 1;
  }
  flush();
  return jinja;
}

std::string jinja_if(const std::string& expression, const std::string& then,
                     const std::string& otherwise = {}) {
  return "{% if " + expression + " %}" + then + "{% else %}" + otherwise + "{% endif %}";
}

/// Builds the entry of `--datasets` for one of Axolotl's.
class AxolotlDataset {
 public:
  AxolotlDataset(Translation& t, const ConfigKey& entry) : t_(t), keys_(entry) {
    if (!keys_["path"].is_set()) throw options::UsageError(entry.origin() + " has no path");
  }

  std::vector<Json> sources() {
    t_.apply(keys_, rules());
    t_.attempt([&] { t_.method() == "sft" ? read_sft_type() : read_preference_type(); });
    return sources_of_files(t_, keys_, source_);
  }

 private:
  KeyRules rules() {
    const auto column = [this](const char* ours) -> KeyAction {
      return [this, ours](Translation&, const ConfigKey& key) { rename(key.text(), ours); };
    };
    const auto message_key = [this](const char* ours) -> KeyAction {
      return [this, ours](Translation&, const ConfigKey& key) { rename_key(key.text(), ours); };
    };
    return {
        {"path split name",
         [this](Translation&, const ConfigKey& key) { source_[key.name] = key.text(); }},
        {"type data_files data_dir field conversation", read_elsewhere},
        {"field_messages", column("messages")},
        {"field_tools", column("tools")},
        {"field_system", column("system")},
        {"field_chosen", column("chosen")},
        {"field_rejected", column("rejected")},
        {"message_field_role", message_key("role")},
        {"message_field_content", message_key("content")},
        {"message_field_training", message_key("training")},
        {"field_thinking", message_key("reasoning_content")},
        {"message_property_mappings",
         [this](Translation&, const ConfigKey& key) {
           const ConfigSection mappings(key);
           for (const ConfigKey& ours : mappings.keys()) rename_key(ours.text(), ours.name);
         }},
        {"roles", [this](Translation&, const ConfigKey& key) { rename_roles(key); }},
        {"roles_to_train", [this](Translation&, const ConfigKey& key) { check_roles(key); }},
        {"chat_template", read_axolotl_chat_template},
        {"chat_template_jinja", option("chat-template")},
        {"train_on_eos=turn train_on_eot=turn",
         differs("kbit trains the token that ends each answer, and no other")},
        {"drop_system_message", lacks("dropping system messages")},
        {"message_field_training_detail", lacks("training a part of a message")},
        {"shards=1 revision=main", lacks("reading a shard or a revision of a data set")},
        {"input_transform logprobs_field", lacks("that transformation of rows")},
        {"ds_type field_human field_model input_format preprocess_shards shards_idx split_thinking "
         "temperature template_thinking_key trust_remote_code",
         ignored},
    };
  }

  void rename(const std::string& theirs, const std::string& ours) {
    if (theirs != ours) source_["rename_columns"][theirs] = ours;
  }

  void rename_key(const std::string& theirs, const std::string& ours) {
    if (theirs != ours) source_["rename_message_keys"][theirs] = ours;
  }

  void rename_roles(const ConfigKey& key) {
    const ConfigSection roles(key);
    for (const ConfigKey& ours : roles.keys()) {
      for (const std::string& theirs : ours.values) {
        if (theirs != ours.name) source_["rename_roles"][theirs] = ours.name;
      }
    }
  }

  void check_roles(const ConfigKey& key) {
    std::vector<std::string> assistant = ConfigSection(keys_["roles"])["assistant"].values;
    assistant.insert(assistant.end(), {"assistant", "gpt", "model"});
    const auto is_assistant = [&](const std::string& role) {
      return std::ranges::count(assistant, role) > 0;
    };
    if (!std::ranges::all_of(key.values, is_assistant)) {
      t_.refuse(key, "has other roles than the assistant",
                "leave it out; `train_on_inputs: true` trains all of them");
    }
  }

  void read_sft_type() {
    const ConfigKey type = keys_["type"];
    const std::string name = type.text("chat_template");
    if (name == "chat_template") return;
    if (name.starts_with('{')) return read_custom_instructions(type);
    if (name == "completion") {
      source_["dataset_text_field"] = keys_["field"].text("text");
      t_.set_default("excess-length-strategy", "truncate");
      return t_.warn(
          "Axolotl cuts a long text into several rows, but kbit keeps only its start; "
          "raise --max-length, or split the texts");
    }
    static const std::map<std::string_view, InstructionFormat> kAlpacaStyles{
        {"alpaca",
         {"{system}\n\n",
          "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
          "### Instruction:\n{instruction}\n\n### Response:\n"}},
        {"alpaca:chat",
         {"SYSTEM: {system}\n",
          "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"}},
        {"alpaca:phi",
         {"<|system|>\n{system}<|end|>\n", "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
          "<|user|>\n{instruction}<|end|>\n<|assistant|>\n"}}};
    const auto style = kAlpacaStyles.find(name == "alpaca:instruct" ? "alpaca" : name);
    if (style == kAlpacaStyles.end()) {
      return t_.refuse(type, "is a type of data set that kbit lacks",
                       "it has chat_template, alpaca, completion, and a mapping with `format`");
    }
    // Models that were trained on the Alpaca format expect these very words.
    const std::string task = "Below is an instruction that describes a task";
    const std::string request = ". Write a response that appropriately completes the request.";
    const std::string context = ", paired with an input that provides further context";
    const std::string system =
        fmt::format("({} if {} | default('') else {})", jinja_string(task + context + request),
                    jinja_column("input"), jinja_string(task + request));
    set_instructions(style->second, system, ConfigSection(ConfigKey{}), type);
  }

  void read_custom_instructions(const ConfigKey& type) {
    const ConfigSection custom(type);
    t_.apply(custom, {{"field_input field_instruction field_output field_system format "
                       "no_input_format system_format system_prompt",
                       read_elsewhere},
                      {"field", ignored}});
    const std::string system =
        fmt::format("({} | default({}))", jinja_column(custom["field_system"].text("system")),
                    jinja_string(custom["system_prompt"].text()));
    const std::string system_format = custom["system_format"].text("{system}");
    const std::string with_input = custom["format"].text("{instruction} {input} ");
    const std::string without_input = custom["no_input_format"].text("{instruction} ");
    set_instructions({system_format, with_input, without_input}, system, custom, type);
  }

  /// `system` is a Jinja expression, and `columns` may name the columns.
  void set_instructions(const InstructionFormat& format, const std::string& system,
                        const ConfigSection& columns, const ConfigKey& type) {
    const std::string input = jinja_column(columns["field_input"].text("input"));
    const FormatFields fields{
        {"system", system},
        {"instruction", jinja_column(columns["field_instruction"].text("instruction"))},
        {"input", input}};
    const auto jinja = [&](std::string_view text) { return jinja_of_format(text, fields, type); };
    source_["prompt_template"] =
        jinja_if(system, jinja(format.system)) +
        jinja_if(input + " | default('')", jinja(format.with_input), jinja(format.without_input));
    source_["completion_field"] = columns["field_output"].text("output");
    source_["raw"] = true;
  }

  /// A type such as "chatml.intel" names a chat format, and the data set whose columns the rows
  /// have.
  void read_preference_type() {
    const ConfigKey type = keys_["type"];
    const std::string name = type.text("chat_template");
    if (name.starts_with('{')) return read_custom_preferences(type);
    const std::string format = name.substr(0, name.find('.'));
    const std::string columns = name.substr(std::min(format.size() + 1, name.size()));
    if (format == "chat_template" || format == "bradley_terry" || format == "passthrough") return;

    static const std::map<std::string_view, std::string> kPromptColumns{
        {"argilla", "instruction"}, {"argilla_chat", ""},  {"default", "prompt"},
        {"icr", "input"},           {"intel", "question"}, {"prompt_pairs", "prompt"},
        {"ultra", "prompt"}};
    const auto prompt = kPromptColumns.find(columns);
    if ((format != "chatml" && format != "llama3") || prompt == kPromptColumns.end()) {
      return t_.refuse(type, "is a type of data set that kbit lacks",
                       "write chat_template, or give rows in TRL's form with --data");
    }
    use_own_chat_template(t_, type);
    const bool is_kto = t_.method() == "kto";
    // These rows hold whole chats, which need no help.
    if (columns == "argilla_chat" || (columns == "ultra" && !is_kto)) return;
    rename(prompt->second, "instruction");
    if (is_kto) return rename("completion", "output");
    if (columns != "argilla") return;
    rename("chosen_response", "chosen");
    rename("rejected_response", "rejected");
  }

  void read_custom_preferences(const ConfigKey& type) {
    const ConfigSection custom(type);
    const auto column = [this](Translation&, const ConfigKey& key) {
      rename(key.text(), key.name.substr(key.name.find('_') + 1));
    };
    t_.apply(custom, {{"field_prompt field_system prompt_format", read_elsewhere},
                      {"field_chosen field_rejected field_completion field_label", column},
                      {"chosen_format={chosen} rejected_format={rejected} "
                       "completion_format={completion}",
                       lacks("formats for these completions")}});
    const FormatFields fields{{"prompt", jinja_column(custom["field_prompt"].text("prompt"))},
                              {"system", jinja_column(custom["field_system"].text("system"))}};
    source_["prompt_template"] =
        jinja_of_format(custom["prompt_format"].text("{prompt}"), fields, type);
    if (t_.method() == "kto") source_["completion_field"] = "completion";
    source_["raw"] = true;
  }

  Translation& t_;
  ConfigSection keys_;
  Json source_ = Json::object();
};

std::vector<Json> axolotl_sources(Translation& t, const ConfigKey& list) {
  std::vector<Json> all;
  for (const ConfigKey& entry : list.items()) {
    t.attempt([&] {
      for (Json& source : AxolotlDataset(t, entry).sources()) all.push_back(std::move(source));
    });
  }
  return all;
}

}  // namespace

void read_axolotl_chat_template(Translation& t, const ConfigKey& key) {
  if (!key.text().starts_with("tokenizer_default") && !key.is("jinja"))
    use_own_chat_template(t, key);
}

void read_axolotl_datasets(Translation& t) {
  set_datasets(t, t.file()["datasets"], t.file()["test_datasets"], axolotl_sources);
}

}  // namespace kbit::cli::keys
