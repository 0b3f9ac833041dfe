// The server's route table, and its life cycle.
#include "kbit/server.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/strings.h"
#include "server/access.h"
#include "server/page/page.h"
#include "server/routes/reply.h"
#include "server/routes/routes.h"
#include "server/sampling_defaults.h"

namespace kbit::server {
namespace {

struct Route {
  std::string_view method;
  /// A path that ends in a slash matches as a prefix.
  std::string_view path;
  void (*handle)(RouteContext&);
  bool needs_key = true;

  bool matches(std::string_view target) const {
    return path.ends_with('/') ? target.starts_with(path) : target == path;
  }
};

constexpr std::array kRoutes{
    Route{"POST", "/v1/chat/completions", chat_completions_route},
    Route{"POST", "/v1/completions", completions_route},
    Route{"POST", "/v1/responses", responses_route},
    Route{"GET", "/v1/responses/", get_response_route},
    Route{"DELETE", "/v1/responses/", delete_response_route},
    Route{"POST", "/v1/messages", anthropic::messages_route},
    Route{"POST", "/v1/messages/count_tokens", anthropic::count_tokens_route},
    Route{"POST", "/v1/embeddings", embeddings_route},
    Route{"POST", "/classify", classify_route},
    Route{"GET", "/v1/models", models_route},
    Route{"GET", "/v1/models/", model_route},
    Route{"POST", "/v1/load_lora_adapter", load_adapter_route},
    Route{"POST", "/v1/unload_lora_adapter", unload_adapter_route},
    Route{"POST", "/tokenize", tokenize_route},
    Route{"POST", "/detokenize", detokenize_route},
    Route{"GET", "/metrics", metrics_route, false},
};

/// The request's route, or else one that has its path and another method, or null.
const Route* find_route(const HttpRequest& request) {
  const Route* found = nullptr;
  for (const Route& route : kRoutes) {
    if (route.matches(request.path) && (found == nullptr || route.method == request.method))
      found = &route;
  }
  return found;
}

std::string allowed_methods(std::string_view path) {
  std::vector<std::string_view> methods;
  for (const Route& route : kRoutes) {
    if (route.matches(path)) methods.push_back(route.method);
  }
  return fmt::format("{}", fmt::join(methods, ", "));
}

ErrorShape error_shape_of(std::string_view path) {
  // The path is "/v1/v1/messages" if Anthropic's client was given OpenAI's base URL.
  return path.find("/v1/messages") != std::string_view::npos ? ErrorShape::anthropic
                                                             : ErrorShape::openai;
}

/// Static routes, which need neither an API key nor a worker thread.
std::optional<HttpResponse> fixed_response(std::string_view path) {
  if (path == "/health") return HttpResponse();
  if (path == "/version") return json_response({{"version", version()}});
  return page_response(path);
}

HttpResponse preflight_response(const HttpRequest& request) {
  return {.headers = {{"Access-Control-Allow-Methods", "GET, POST, DELETE"},
                      {"Access-Control-Allow-Headers",
                       std::string(request.header("access-control-request-headers"))},
                      {"Access-Control-Max-Age", "600"}}};
}

ServeOptions checked(const ServeOptions& options) {
  constexpr int kLastPort = 65535;
  constexpr int kMaxSequences = 1 << 20;
  if (options.port < 0 || options.port > kLastPort)
    throw error("--port is {}", options.port).cure("set it between 0 and {}", kLastPort);
  if (options.max_queued_seqs < 0 || options.max_queued_seqs > kMaxSequences) {
    throw error("--max-queued-seqs is {}", options.max_queued_seqs)
        .cure("set it between 0 and {}", kMaxSequences);
  }
  if (!(options.idle_timeout > 0))
    throw error("--idle-timeout is {}", options.idle_timeout).cure("set it to more than 0");
  if (!options.runtime_lora_dir.empty() && !fs::is_directory(options.runtime_lora_dir))
    throw error("--runtime-lora-dir {} is no folder", options.runtime_lora_dir).cure("create it");
  read_generation_overrides(options.override_generation_config);
  return options;
}

}  // namespace
}  // namespace kbit::server

namespace kbit {

struct Server::State final : server::HttpHandler {
  using ApiError = server::ApiError;

  State(const std::string& model, const ServeOptions& given)
      : options(server::checked(given)),
        http(options.host, options.port,
             {options.max_body_size, options.idle_timeout, options.shutdown_timeout}),
        access(options, http.is_loopback()),
        service(model, options) {}

  std::optional<server::HttpResponse> on_headers(const server::HttpRequest& request,
                                                 server::Headers& headers) override;
  void handle(const server::HttpRequest& request,
              const std::shared_ptr<server::Exchange>& exchange) override;
  server::HttpResponse error_response(std::string_view path, int status,
                                      const std::string& message) override {
    return ApiError(Error(message), "", status).to_response(server::error_shape_of(path));
  }
  bool tick() override;
  void log_activity();

  const ServeOptions options;
  const std::int64_t started = server::unix_time();
  // `service` is destroyed before `http`, since its replies refer to connections.
  server::HttpServer http;
  const server::Access access;
  Service service;

  std::atomic<bool> should_drain = false;
  bool is_draining = false;
  std::optional<Stopwatch> since_failure;
  Stopwatch since_logged;
  EngineStats logged;
};

std::optional<server::HttpResponse> Server::State::on_headers(const server::HttpRequest& request,
                                                              server::Headers& headers) {
  headers.emplace_back("X-Content-Type-Options", "nosniff");
  try {
    access.check_origin(request, headers);
    if (should_drain) return error_response(request.path, 503, "the server is shutting down");
    if (request.method == "OPTIONS") return server::preflight_response(request);
    std::optional<server::HttpResponse> fixed = server::fixed_response(request.path);
    const server::Route* route = server::find_route(request);
    if (!fixed && route == nullptr) {
      return error_response(request.path, 404,
                            fmt::format("there is no route {}; the base URL ends in /v1 for "
                                        "OpenAI's clients, and before it for Anthropic's",
                                        request.path.substr(0, 200)));
    }
    if (request.method != (fixed ? "GET" : route->method)) {
      const std::string methods = fixed ? "GET" : server::allowed_methods(request.path);
      headers.emplace_back("Allow", methods);
      return error_response(request.path, 405, fmt::format("this route takes only {}", methods));
    }
    if (!fixed && route->needs_key) access.check_key(request);
    return fixed;
  } catch (const ApiError& failure) {
    return failure.to_response(server::error_shape_of(request.path));
  }
}

void Server::State::handle(const server::HttpRequest& request,
                           const std::shared_ptr<server::Exchange>& exchange) {
  const server::Route& route = *server::find_route(request);
  try {
    const Json body =
        route.method == "POST" ? server::parse_body(request.body, *request.memory) : Json::object();
    server::RouteContext context{service,
                                 options,
                                 started,
                                 std::string_view(request.path).substr(route.path.size()),
                                 server::Fields(body),
                                 exchange,
                                 request.memory,
                                 access.key_of(request)};
    route.handle(context);
  } catch (const ApiError& failure) {
    exchange->respond(failure.to_response(server::error_shape_of(request.path)));
  } catch (const OutOfRequestMemory& failure) {
    exchange->respond(ApiError(failure).to_response(server::error_shape_of(request.path)));
  } catch (const Error& failure) {
    exchange->respond(error_response(request.path, 400, failure.what()));
  } catch (const std::exception& failure) {
    // The message may quote the request, which stays out of the log.
    log::warning("a request to {} failed, and its client was told why", route.path);
    exchange->respond(error_response(request.path, 500, failure.what()));
  }
}

bool Server::State::tick() {
  check_interrupt();
  if (const std::exception_ptr failure = service.failure()) {
    service.dispatcher().fail_all(failure);
    // The grace period lets clients read the error.
    constexpr double kGraceSeconds = 1;
    if (!since_failure) since_failure.emplace();
    if (since_failure->seconds() > kGraceSeconds) std::rethrow_exception(failure);
    return should_drain = true;
  }
  log_activity();
  if (should_drain) service.expect_end();
  if (should_drain && !std::exchange(is_draining, true))
    log::info("shutting down once the running requests have finished");
  return is_draining;
}

void Server::State::log_activity() {
  constexpr double kPeriod = 10;
  const double seconds = since_logged.seconds();
  if (seconds < kPeriod) return;
  const EngineStats now = service.dispatcher().stats();
  const std::int64_t prompt = now.prompt_tokens - logged.prompt_tokens;
  const std::int64_t generated = now.generated_tokens - logged.generated_tokens;
  if (prompt + generated + now.running > 0) {
    log::info(
        "prefill: {:.0f} tokens/s; decode: {:.1f} tokens/s; {} running, {} waiting; KV cache "
        "{:.0f}% full",
        prompt / seconds, generated / seconds, now.running, now.waiting, 100 * now.kv_cache_usage);
  }
  logged = now;
  since_logged = {};
}

Server::Server(const std::string& model, const ServeOptions& options)
    : state_(std::make_unique<State>(model, options)) {
  if (!state_->http.is_loopback() && options.api_key.empty())
    log::warning("anyone who can reach {} may use the server; --api-key limits that", url());
}

Server::~Server() = default;

const ModelInfo& Server::info() const {
  return state_->service.info();
}

std::vector<std::string> Server::models() const {
  std::vector<std::string> names;
  for (const auto& model : state_->service.models())
    names.insert(names.end(), model->names.begin(), model->names.end());
  return names;
}

std::vector<std::string> Server::describe_sampling_defaults() const {
  const GenerateOptions overrides =
      server::read_generation_overrides(state_->options.override_generation_config);
  std::vector<std::string> lines;
  std::vector<std::vector<std::string>> names;
  for (const auto& model : state_->service.models()) {
    if (!model->tasks.contains(Task::generate)) continue;
    const std::string line = server::describe_defaults(model->generation, overrides);
    const size_t index = std::ranges::find(lines, line) - lines.begin();
    if (index == lines.size()) lines.push_back(line);
    names.resize(lines.size());
    names[index].push_back(model->names[0]);
  }
  for (size_t i = 0; i < lines.size(); ++i)
    lines[i] = fmt::format("sampling defaults of {}: {}", first_few(names[i]), lines[i]);
  return lines;
}

std::int64_t Server::cache_tokens() const {
  return std::int64_t{state_->service.dispatcher().stats().kv_blocks} * kKvBlockTokens;
}

int Server::port() const {
  return state_->http.port();
}

std::string Server::url() const {
  const std::string& host = state_->options.host;
  return host.find(':') != std::string::npos ? fmt::format("http://[{}]:{}", host, port())
                                             : fmt::format("http://{}:{}", host, port());
}

void Server::run() {
  state_->http.run(*state_, state_->service.request_memory());
  if (const std::exception_ptr failure = state_->service.failure()) std::rethrow_exception(failure);
}

void Server::drain() {
  state_->should_drain = true;
}

}  // namespace kbit
