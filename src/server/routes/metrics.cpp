// GET /metrics, in Prometheus' text format and under vLLM's names.
#include <fstream>
#include <numeric>

#include <unistd.h>

#include "server/routes/routes.h"

namespace kbit::server {
namespace {

class Exposition {
 public:
  explicit Exposition(std::string_view model) : labels_("model_name=\"") {
    for (const char c : model) {
      if (c == '\\' || c == '"' || c == '\n') labels_ += '\\';
      labels_ += c == '\n' ? 'n' : c;
    }
    labels_ += '"';
  }

  void family(std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
  }

  /// `labels` start with a comma.
  void sample(std::string_view name, double value, std::string_view labels = {}) {
    text += fmt::format("{}{{{}{}}} {}\n", name, labels_, labels, value);
  }

  void single(std::string_view name, double value, std::string_view help) {
    family(name, name.ends_with("_total") ? "counter" : "gauge", help);
    sample(name, value);
  }

  void histogram(const std::string& name, const Histogram& values, std::string_view help) {
    family(name, "histogram", help);
    double count = 0;
    for (size_t i = 0; i < values.counts.size(); ++i) {
      count += values.counts[i];
      sample(
          name + "_bucket", count,
          i < values.bounds.size() ? fmt::format(",le=\"{}\"", values.bounds[i]) : ",le=\"+Inf\"");
    }
    sample(name + "_sum", values.sum);
    sample(name + "_count", count);
  }

  std::string text;

 private:
  std::string labels_;
};

void add_speculation(Exposition& out, const EngineStats& stats) {
  const auto& accepted = stats.accepted_tokens;
  out.single("vllm:spec_decode_num_drafts_total", stats.drafts, "Drafts that were verified.");
  out.single("vllm:spec_decode_num_draft_tokens_total", stats.draft_tokens,
             "Draft tokens that were verified.");
  out.single("vllm:spec_decode_num_accepted_tokens_total",
             std::reduce(accepted.begin(), accepted.end()), "Draft tokens that were accepted.");
  const std::string_view by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total";
  out.family(by_position, "counter", "Accepted draft tokens at each position of a draft.");
  for (size_t i = 0; i < accepted.size(); ++i)
    out.sample(by_position, accepted[i], fmt::format(",position=\"{}\"", i));
}

double resident_memory() {
  double size = 0;
  double pages = 0;
  std::ifstream("/proc/self/statm") >> size >> pages;
  return pages * getpagesize();
}

}  // namespace

void metrics_route(RouteContext& context) {
  const EngineStats stats = context.service.dispatcher().stats();
  const auto first = context.service.models()[0];
  Exposition out(first->adapter ? first->parent : first->names[0]);
  out.single("vllm:num_requests_running", stats.running, "Sequences in the running batch.");
  out.single("vllm:num_requests_waiting", stats.waiting, "Sequences waiting to be scheduled.");
  out.single("vllm:kv_cache_usage_perc", stats.kv_cache_usage,
             "The fraction of KV cache blocks in use, in the fullest pool, from 0 to 1.");
  out.single("vllm:num_preemptions_total", stats.preemptions,
             "Sequences preempted for lack of KV cache blocks.");
  out.single("vllm:prompt_tokens_total", stats.prompt_tokens, "Prompt tokens processed.");
  out.single("vllm:generation_tokens_total", stats.generated_tokens, "Tokens generated.");
  out.single("vllm:prefix_cache_queries_total",
             context.options.enable_prefix_caching ? stats.prompt_tokens : 0,
             "Tokens looked up in the prefix cache.");
  out.single("vllm:prefix_cache_hits_total", stats.cached_tokens,
             "Tokens found in the prefix cache.");
  add_speculation(out, stats);
  out.family("vllm:request_success_total", "counter", "Finished sequences.");
  for (const auto& [reason, count] : stats.finished)
    out.sample("vllm:request_success_total", count, fmt::format(",finished_reason=\"{}\"", reason));
  out.histogram("vllm:time_to_first_token_seconds", stats.first_token_seconds,
                "Time from queueing to the first token.");
  out.histogram("vllm:inter_token_latency_seconds", stats.token_seconds,
                "Time between consecutive tokens.");
  out.histogram("vllm:e2e_request_latency_seconds", stats.total_seconds,
                "Time from queueing to the last token.");
  out.histogram("vllm:request_prompt_tokens", stats.prompt_lengths, "Prompt length in tokens.");
  out.histogram("vllm:request_generation_tokens", stats.completion_lengths,
                "Completion length in tokens.");
  out.family("vllm:cache_config_info", "gauge", "The KV cache's size and type.");
  out.sample("vllm:cache_config_info", 1,
             fmt::format(R"(,block_size="{}",num_gpu_blocks="{}",cache_dtype="{}")", kKvBlockTokens,
                         stats.kv_blocks, context.options.kv_cache_dtype));
  out.single("process_resident_memory_bytes", resident_memory(), "Resident memory.");
  context.exchange->respond({200, "text/plain; version=0.0.4; charset=utf-8", std::move(out.text)});
}

}  // namespace kbit::server
