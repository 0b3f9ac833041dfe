// POST /v1/embeddings
#include <bit>
#include <utility>

#include <openssl/evp.h>

#include "runtime/embedder.h"
#include "server/routes/pooling_request.h"

namespace kbit::server {
namespace {

/// A JSON string with the floats' little-endian bytes in base64.
std::string base64_floats(std::span<const float> values) {
  static_assert(std::endian::native == std::endian::little);
  // OpenSSL ends the digits with a null, which the closing quote replaces.
  std::vector<unsigned char> text(2 + (values.size_bytes() + 2) / 3 * 4, '"');
  EVP_EncodeBlock(&text[1], reinterpret_cast<const unsigned char*>(values.data()),
                  static_cast<int>(values.size_bytes()));
  text.back() = '"';
  return {text.begin(), text.end()};
}

/// Returns whether the embeddings are sent in base64.
bool read_encoding(Fields& body) {
  const std::string format = body.text("encoding_format").value_or("float");
  if (format != "float" && format != "base64")
    throw body.invalid("encoding_format", "float or base64");
  body.unsupported("embed_dtype", R"("float32")");
  if (body.text("endianness") != "little") body.unsupported("endianness", R"("native")");
  return format == "base64";
}

EmbedOptions read_embed_options(RouteContext& context) {
  // Each input repeats the prompt, so the body's limit alone would not bound the work.
  constexpr size_t kMaxPromptBytes = 8192;
  Fields& body = context.body;
  EmbedOptions options{.pooling = context.options.pooling,
                       .prompt_name = body.text("prompt_name").value_or(""),
                       .prompt = body.text("prompt"),
                       .dimensions = body.integer("dimensions", 1, context.service.hidden_size()),
                       .normalize = body.flag("normalize"),
                       .truncate_prompt_tokens = body.integer("truncate_prompt_tokens", -1),
                       .truncation_side = body.text("truncation_side").value_or("")};
  if (const std::optional<bool> normalize = body.flag("use_activation"))
    options.normalize = normalize;
  if (options.prompt && options.prompt->size() > kMaxPromptBytes)
    throw body.invalid("prompt", fmt::format("a string of up to {} bytes", kMaxPromptBytes));
  if (body.any("messages") == nullptr)
    options.add_special_tokens = body.flag("add_special_tokens").value_or(true);
  if (has_text_input(body)) return options;
  if (!options.prompt_name.empty() || !options.prompt.value_or("").empty()) {
    throw ApiError(error("a prompt is put before texts, but input has none")
                       .cure("send the texts as input, or leave the prompt out"),
                   options.prompt ? "prompt" : "prompt_name");
  }
  options.prompt = "";
  return options;
}

}  // namespace

void embeddings_route(RouteContext& context) {
  constexpr std::uint64_t kItemBytes = 96;
  constexpr std::uint64_t kBase64FloatBytes = 6;
  GenerationRequest generation = request_for_model(context);
  require_task(generation, Task::embed);
  const ServedModel& model = *generation.model;
  const bool is_base64 = read_encoding(context.body);
  const Embedder embedder({model.embedding, generation.tokenizer(), model.chat,
                           context.service.info().context, context.service.hidden_size()},
                          read_embed_options(context));
  read_pooling_inputs(context, embedder.encoder(), generation);
  const auto write = [embedder, is_base64](size_t index, const std::vector<float>& pooled) {
    const std::vector<float> values = embedder.finish(pooled);
    return fmt::format(R"({{"index":{},"object":"embedding","embedding":{}}})", index,
                       is_base64 ? base64_floats(values) : float_list(values));
  };
  start_pooling(
      context, std::move(generation), embedder.pooling(),
      {"embd-",
       kItemBytes + embedder.dimensions() * (is_base64 ? kBase64FloatBytes : kMaxFloatBytes),
       write});
}

}  // namespace kbit::server
