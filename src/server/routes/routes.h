// Each route reads its request and answers it, at once or as tokens come. It fails by throwing.
#pragma once

#include <memory>

#include "server/http/http.h"
#include "server/routes/fields.h"
#include "server/service.h"

namespace kbit::server {

struct Visit {
  Service& service;
  const ServeOptions& options;
  /// When the server started, in seconds since 1970.
  std::int64_t started;
  /// What follows the route's own path.
  std::string_view rest_of_path;
  /// Empty for a GET.
  Fields body;
  std::shared_ptr<Exchange> exchange;
  /// For what lives no longer than the visit.
  std::shared_ptr<Reservation> memory;
  /// Empty if the server has none.
  std::string_view api_key;
};

void chat_completions_route(Visit& visit);
void completions_route(Visit& visit);
void responses_route(Visit& visit);

// models.cpp
void models_route(Visit& visit);
void model_route(Visit& visit);
void tokenize_route(Visit& visit);
void detokenize_route(Visit& visit);
void load_adapter_route(Visit& visit);
void unload_adapter_route(Visit& visit);

void metrics_route(Visit& visit);

}  // namespace kbit::server
