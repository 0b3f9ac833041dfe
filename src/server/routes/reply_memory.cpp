#include "server/routes/reply_memory.h"

#include <algorithm>
#include <limits>

namespace kbit::server {
namespace {

constexpr Reservation::Purpose kCompletions{
    "its answers", "lower n, max_tokens or the number of log-probabilities, stream the answers"};

/// The bytes of one token id, in the engine's list and in a sorted copy.
constexpr std::uint64_t kTokenCost = 2 * sizeof(TokenId);
/// OutputCosts::logprob for prompt tokens, which the engine keeps and even a stream sends at once.
constexpr std::uint64_t kPromptLogprobCost = 300;
constexpr std::uint64_t kTypicalTokenBytes = 6;
/// The length reserved for a completion without `max_tokens`. It can go on while there is memory.
constexpr std::int64_t kTypicalCompletionTokens = 2048;

/// Each sequence has its own copy of the settings, and its own stop search and parser.
std::uint64_t sequence_bytes(const GenerationRequest& generation) {
  const Request& settings = generation.settings;
  if (settings.pooling) return 2 * sizeof(Request);
  std::uint64_t bytes = 8192 + 8 * (settings.adjustments.bias.size() + settings.end_ids.size());
  for (const std::string& stop : settings.stop) bytes += 256 + 20 * stop.size();
  for (const std::string& tool : generation.format.tools) bytes += 160 + 2 * tool.size();
  return bytes;
}

}  // namespace

std::uint64_t escaped_size(std::string_view text) {
  const auto is_escaped = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
  return text.size() + 5 * std::ranges::count_if(text, is_escaped);
}

ReplyMemory::ReplyMemory(const RouteContext& context, const GenerationRequest& generation,
                         const OutputCosts& costs)
    : generation_(generation),
      costs_(costs),
      sequences_(context.memory->sibling()),
      output_(std::make_shared<Reservation>(context.memory->sibling())),
      used_(costs.repeated) {
  const Request& settings = generation.settings;
  const std::uint64_t listed = settings.logprobs ? *settings.logprobs + 2 : 0;
  const auto usual_listing = [&](std::uint64_t cost) {
    return listed * cost * (10 + kTypicalTokenBytes) / 10;
  };
  const std::uint64_t per_token =
      kTokenCost + kTypicalTokenBytes * costs.text + usual_listing(costs.logprob);
  const std::int64_t most_tokens = settings.max_tokens == std::numeric_limits<int>::max()
                                       ? kTypicalCompletionTokens
                                       : settings.max_tokens;
  std::uint64_t working = 0;
  std::uint64_t output = costs.repeated;
  for (const std::vector<TokenId>& prompt : generation.prompts) {
    working += generation.choices * sequence_bytes(generation) +
               (generation.choices + 1) * kTokenCost * prompt.size();
    const std::uint64_t tokens =
        std::min<std::int64_t>(most_tokens, context.service.info().context - std::ssize(prompt));
    output += generation.choices * tokens * per_token;
    if (settings.scores_prompt)
      output += generation.choices * prompt.size() * usual_listing(kPromptLogprobCost);
  }
  if (settings.grammar) {
    working += grammar::Matcher::kMinCacheBytes *
               std::min<std::uint64_t>(generation.prompts.size() * generation.choices,
                                       context.options.max_num_seqs);
  }
  sequences_.check_possible(working + output, kCompletions);
  sequences_.cover(working, kCompletions);
  output_->cover(output, kCompletions);
}

std::uint64_t ReplyMemory::listed_bytes(const TokenLogprobs& logprobs, std::uint64_t cost) const {
  const auto tenths = [&](TokenId id) { return 10 + generation_.tokenizer().spelling(id).size(); };
  // The token itself is listed twice.
  std::uint64_t total = 2 * tenths(logprobs.token);
  for (const auto& [id, logprob] : logprobs.top) total += tenths(id);
  return total * cost / 10;
}

void ReplyMemory::use(std::uint64_t bytes) {
  constexpr std::uint64_t kStep = 16 << 10;
  used_ += bytes;
  if (used_ > output_->size()) output_->cover(used_ + kStep, kCompletions);
}

void ReplyMemory::add(const Event& event) {
  std::uint64_t bytes = kTokenCost + costs_.text * escaped_size(event.text);
  if (event.logprobs && costs_.logprob > 0) bytes += listed_bytes(*event.logprobs, costs_.logprob);
  for (const TokenLogprobs& scored : event.prompt_logprobs)
    bytes += listed_bytes(scored, kPromptLogprobCost);
  use(bytes);
}

void ReplyMemory::release() {
  sequences_.shrink_to(0);
  output_.reset();
}

void ReplyMemory::add_tool_call() {
  // A call's id, name and other members take as much as a text of this length.
  use(256 * costs_.text);
}

}  // namespace kbit::server
