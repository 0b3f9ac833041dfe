// The route handlers. Each answers at once or as tokens arrive, and reports errors by throwing.
#pragma once

#include <memory>

#include "server/http/http.h"
#include "server/routes/fields.h"
#include "server/service.h"

namespace kbit::server {

struct RouteContext {
  Service& service;
  const ServeOptions& options;
  /// When the server started, in seconds since 1970.
  std::int64_t started;
  /// What follows the route's own path.
  std::string_view rest_of_path;
  /// The JSON body, which is empty unless the method is POST.
  Fields body;
  std::shared_ptr<Exchange> exchange;
  /// Reserves memory for data that lives no longer than the handler's call.
  std::shared_ptr<Reservation> memory;
  /// The request's API key. Empty if the server requires none.
  std::string_view api_key;
};

void chat_completions_route(RouteContext& context);
void completions_route(RouteContext& context);
void embeddings_route(RouteContext& context);
void classify_route(RouteContext& context);

// responses/routes.cpp
void responses_route(RouteContext& context);
void get_response_route(RouteContext& context);
void delete_response_route(RouteContext& context);

namespace anthropic {
void messages_route(RouteContext& context);
void count_tokens_route(RouteContext& context);
}  // namespace anthropic

// models.cpp
void models_route(RouteContext& context);
void model_route(RouteContext& context);
void tokenize_route(RouteContext& context);
void detokenize_route(RouteContext& context);
void load_adapter_route(RouteContext& context);
void unload_adapter_route(RouteContext& context);

void metrics_route(RouteContext& context);

}  // namespace kbit::server
