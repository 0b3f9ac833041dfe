// POST /v1/responses, and GET and DELETE /v1/responses/ID.
#include <algorithm>
#include <utility>

#include "server/response_store.h"
#include "server/routes/responses/input.h"
#include "server/routes/responses/reply.h"

namespace kbit::server {

void responses_route(RouteContext& context) {
  Fields& body = context.body;
  GenerationRequest generation = request_for_model(context);
  generation.prompt_field = "input";
  read_settings(body, generation, body.integer("max_output_tokens", 1));
  body.unsupported("conversation", "null", "use previous_response_id");
  body.unsupported("prompt", "null", "send the prompt as instructions and input");
  body.unsupported("context_management");
  body.unsupported("background", "false");
  body.unsupported("truncation", R"("disabled")");
  // `max_tool_calls` concerns only hosted tools. The other values of `include` concern those, or
  // ask for encrypted reasoning, which a client that gets the reasoning's text does not need.
  body.accept({"max_tool_calls", "client_metadata"});
  const Json* include = body.list("include");
  const int top = body.integer("top_logprobs", 0, kMaxLogprobs).value_or(0);
  if (top > 0 || (include != nullptr && std::count(include->begin(), include->end(),
                                                   "message.output_text.logprobs") > 0)) {
    generation.settings.logprobs = top;
  }
  ResponseSetup setup;
  prepare_chat(context, read_responses_input(context, setup), generation);
  start_response(context, std::move(generation), std::move(setup));
}

void get_response_route(RouteContext& context) {
  const std::string id(context.rest_of_path);
  std::optional<std::string> json =
      context.service.responses().find_response(context.api_key, id, *context.memory);
  if (!json) throw ApiError(not_stored(id), "", 404);
  context.memory->add(json->size(), {"the response", "ask for shorter responses"});
  context.exchange->keep(context.memory);
  context.exchange->respond({200, "application/json", std::move(*json)});
}

void delete_response_route(RouteContext& context) {
  const std::string id(context.rest_of_path);
  if (!context.service.responses().remove(context.api_key, id))
    throw ApiError(not_stored(id), "", 404);
  context.exchange->respond(json_response({{"id", id}, {"object", "response"}, {"deleted", true}}));
}

}  // namespace kbit::server
