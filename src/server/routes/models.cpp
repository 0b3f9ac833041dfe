// The routes that list models, use their tokenizers, and load and unload adapters.
#include <charconv>

#include "base/log.h"
#include "server/routes/chat_request.h"

namespace kbit::server {
namespace {

Json model_card(const Visit& visit, const ServedModel& model, const std::string& name) {
  Json card;
  card["id"] = name;
  card["object"] = "model";
  card["created"] = visit.started;
  card["owned_by"] = "kbit";
  card["parent"] = model.adapter ? Json(model.parent) : Json();
  card["max_model_len"] = visit.service.info().context;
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

void require_runtime_adapters(const Visit& visit) {
  if (!visit.options.runtime_lora_dir.empty()) return;
  throw ApiError(error("this server does not load or unload adapters while it runs")
                     .cure("start it with --runtime-lora-dir DIR"),
                 "", 404);
}

/// The real path of a folder that lies within `root`, as does all that its links lead to.
fs::path confined_folder(const fs::path& root, const std::string& given) {
  const auto is_within = [top = fs::canonical(root)](const fs::path& path) {
    std::error_code failure;
    const fs::path real = fs::canonical(path, failure);
    return !failure && std::ranges::mismatch(top, real).in1 == top.end();
  };
  const fs::path folder = root / given;
  // One answer for both, so that it tells nothing of the rest of the disk.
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

void models_route(Visit& visit) {
  Json list;
  list["object"] = "list";
  for (const auto& model : visit.service.models()) {
    for (const std::string& name : model->names)
      list["data"].push_back(model_card(visit, *model, name));
  }
  visit.exchange->respond(json_response(list));
}

void model_route(Visit& visit) {
  const std::string name = percent_decoded(visit.rest_of_path);
  const auto model = visit.service.find(name);
  if (!model) throw no_such_model(visit.service, name);
  visit.exchange->respond(json_response(model_card(visit, *model, name)));
}

void tokenize_route(Visit& visit) {
  Fields& body = visit.body;
  Order order = order_for_model(visit);
  if (body.any("messages") != nullptr) {
    prepare_chat(visit, read_chat(body, *visit.memory), order);
  } else {
    const std::string prompt = body.required_text("prompt");
    order.prompts.push_back(
        encode_prompt(visit, order, prompt, body.flag("add_special_tokens").value_or(true)));
  }
  const std::vector<TokenId>& ids = order.prompts[0];
  const bool lists_spellings = body.flag("return_token_strs").value_or(false);
  // Each value lies in the tree and in the response, and the list of ids is copied once.
  std::uint64_t bytes = 64 * ids.size();
  for (size_t i = 0; lists_spellings && i < ids.size(); ++i)
    bytes += 128 + 16 * order.tokenizer().spelling(ids[i]).size();
  visit.memory->add(bytes, {"the list of its tokens", "shorten the text"});
  Json result;
  result["count"] = ids.size();
  result["max_model_len"] = visit.service.info().context;
  result["tokens"] = ids;
  if (lists_spellings) {
    Json& spellings = result["token_strs"] = Json::array();
    for (const TokenId id : ids) spellings.push_back(order.tokenizer().spelling(id));
  }
  body.finish();
  visit.exchange->keep(visit.memory);
  visit.exchange->respond(json_response(result));
}

void detokenize_route(Visit& visit) {
  Fields& body = visit.body;
  const Order order = order_for_model(visit);
  const Json* given = body.list("tokens");
  if (given == nullptr) throw body.invalid("tokens", "a list of token ids");
  body.finish();
  Json result;
  result["prompt"] =
      decode_prompt(visit, order, read_ids(body, "tokens", *given, order.vocab_size));
  visit.exchange->keep(visit.memory);
  visit.exchange->respond(json_response(result));
}

void load_adapter_route(Visit& visit) {
  require_runtime_adapters(visit);
  constexpr size_t kMostNameBytes = 200;
  Fields& body = visit.body;
  const std::string name = body.required_text("lora_name");
  if (name.empty() || name.size() > kMostNameBytes || name.find('\n') != std::string::npos)
    throw body.invalid("lora_name", "one line of 1 to 200 bytes");
  const std::string path = body.required_text("lora_path");
  const bool may_replace = body.flag("load_inplace").value_or(false);
  body.finish();
  visit.service.load_adapter({name, confined_folder(visit.options.runtime_lora_dir, path)},
                             may_replace);
  log::info("loaded the adapter {}", name);
  visit.exchange->respond({200, "text/plain; charset=utf-8", "loaded " + name + "\n"});
}

void unload_adapter_route(Visit& visit) {
  require_runtime_adapters(visit);
  const std::string name = visit.body.required_text("lora_name");
  visit.body.finish();
  if (!visit.service.unload_adapter(name))
    throw ApiError(error("no adapter is named '{}'", name), "lora_name", 404, "model_not_found");
  log::info("unloaded the adapter {}", name);
  visit.exchange->respond({200, "text/plain; charset=utf-8", "unloaded " + name + "\n"});
}

}  // namespace kbit::server
