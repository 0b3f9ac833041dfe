// The routes that list models, use their tokenizers, and load and unload adapters.
#include <charconv>
#include <ctime>

#include <fmt/chrono.h>

#include "base/log.h"
#include "server/routes/openai_chat.h"

namespace kbit::server {
namespace {

Json model_card(const RouteContext& context, const ServedModel& model, const std::string& name) {
  Json card;
  card["id"] = name;
  card["object"] = "model";
  card["created"] = context.started;
  card["owned_by"] = "kbit";
  card["parent"] = model.adapter ? Json(model.parent) : Json();
  card["max_model_len"] = context.service.info().context;
  // Anthropic's clients read these members instead.
  card["type"] = "model";
  card["display_name"] = name;
  card["created_at"] =
      fmt::format("{:%FT%TZ}", fmt::gmtime(static_cast<std::time_t>(context.started)));
  card["lifecycle"] = "active";
  card["max_input_tokens"] = context.service.info().context;
  return card;
}

std::string percent_decoded(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = text[i];
    const char* digits = text.data() + i + 1;
    if (byte == '%' && i + 2 < text.size()) {
      unsigned char escaped = 0;
      if (std::from_chars(digits, digits + 2, escaped, 16).ptr == digits + 2) {
        byte = escaped;
        i += 2;
      }
    }
    plain += static_cast<char>(byte);
  }
  return plain;
}

void require_runtime_adapters(const RouteContext& context) {
  if (!context.options.runtime_lora_dir.empty()) return;
  throw ApiError(error("this server does not load or unload adapters while it runs")
                     .cure("start it with --runtime-lora-dir DIR"),
                 "", 404);
}

/// Resolves a folder's real path. Throws unless it and the targets of all its links lie within
/// `root`.
fs::path confined_folder(const fs::path& root, const std::string& given) {
  const auto is_within = [top = fs::canonical(root)](const fs::path& path) {
    std::error_code failure;
    const fs::path real = fs::canonical(path, failure);
    return !failure && std::ranges::mismatch(top, real).in1 == top.end();
  };
  const fs::path folder = root / given;
  // A missing folder and one outside `root` get the same error, which reveals nothing of the disk.
  if (given.find('\0') != std::string::npos || !is_within(folder) || !fs::is_directory(folder)) {
    throw ApiError(error("lora_path '{}' is no folder within --runtime-lora-dir", given),
                   "lora_path", 404);
  }
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_symlink() || (is_within(entry.path()) && !entry.is_directory())) continue;
    throw ApiError(error("{} in lora_path '{}' is a link to a folder, or out of --runtime-lora-dir",
                         entry.path().filename().string(), given)
                       .cure("put a copy there"),
                   "lora_path");
  }
  return fs::canonical(folder);
}

}  // namespace

void models_route(RouteContext& context) {
  Json list;
  list["object"] = "list";
  for (const auto& model : context.service.models()) {
    for (const std::string& name : model->names)
      list["data"].push_back(model_card(context, *model, name));
  }
  const Json ends{{"first_id", list["data"].front()["id"]},
                  {"last_id", list["data"].back()["id"]},
                  {"has_more", false}};
  list.update(ends);
  context.exchange->respond(json_response(list));
}

void model_route(RouteContext& context) {
  const std::string name = percent_decoded(context.rest_of_path);
  const auto model = context.service.find(name);
  if (!model) throw no_such_model(context.service, name);
  context.exchange->respond(json_response(model_card(context, *model, name)));
}

void tokenize_route(RouteContext& context) {
  Fields& body = context.body;
  GenerationRequest generation = request_for_model(context);
  if (body.any("messages") != nullptr) {
    prepare_chat(context, read_chat(body, *context.memory), generation);
  } else {
    const std::string prompt = body.required_text("prompt");
    generation.prompts.push_back(tokenize_prompt(context, generation, prompt,
                                                 body.flag("add_special_tokens").value_or(true)));
  }
  const std::vector<TokenId>& ids = generation.prompts[0];
  const bool lists_spellings = body.flag("return_token_strs").value_or(false);
  // Each value is held in the JSON tree and in the response, and the list of ids is copied once.
  std::uint64_t bytes = 64 * ids.size();
  for (size_t i = 0; lists_spellings && i < ids.size(); ++i)
    bytes += 128 + 16 * generation.tokenizer().spelling(ids[i]).size();
  context.memory->add(bytes, {"the list of its tokens", "shorten the text"});
  Json result;
  result["count"] = ids.size();
  result["max_model_len"] = context.service.info().context;
  result["tokens"] = ids;
  if (lists_spellings) {
    Json& spellings = result["token_strs"] = Json::array();
    for (const TokenId id : ids) spellings.push_back(generation.tokenizer().spelling(id));
  }
  body.finish();
  context.exchange->keep(context.memory);
  context.exchange->respond(json_response(result));
}

void detokenize_route(RouteContext& context) {
  Fields& body = context.body;
  const GenerationRequest generation = request_for_model(context);
  const Json* given = body.list("tokens");
  if (given == nullptr) throw body.invalid("tokens", "a list of token ids");
  body.finish();
  Json result;
  result["prompt"] = detokenize_prompt(context, generation,
                                       read_ids(body, "tokens", *given, generation.vocab_size));
  context.exchange->keep(context.memory);
  context.exchange->respond(json_response(result));
}

void load_adapter_route(RouteContext& context) {
  require_runtime_adapters(context);
  constexpr size_t kMaxNameBytes = 200;
  Fields& body = context.body;
  const std::string name = body.required_text("lora_name");
  if (name.empty() || name.size() > kMaxNameBytes || name.find('\n') != std::string::npos)
    throw body.invalid("lora_name", "one line of 1 to 200 bytes");
  const std::string path = body.required_text("lora_path");
  const bool may_replace = body.flag("load_inplace").value_or(false);
  body.finish();
  context.service.load_adapter({name, confined_folder(context.options.runtime_lora_dir, path)},
                               may_replace);
  log::info("loaded the adapter {}", name);
  context.exchange->respond({200, "text/plain; charset=utf-8", "loaded " + name + "\n"});
}

void unload_adapter_route(RouteContext& context) {
  require_runtime_adapters(context);
  const std::string name = context.body.required_text("lora_name");
  context.body.finish();
  if (!context.service.unload_adapter(name))
    throw ApiError(error("no adapter is named '{}'", name), "lora_name", 404, "model_not_found");
  log::info("unloaded the adapter {}", name);
  context.exchange->respond({200, "text/plain; charset=utf-8", "unloaded " + name + "\n"});
}

}  // namespace kbit::server
