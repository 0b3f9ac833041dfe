#include "engine/engine.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/random.h"
#include "engine/speculative/prompt_lookup.h"

namespace kbit {

EngineAdapter::EngineAdapter(std::shared_ptr<const Adapter> whole)
    : modules(std::move(whole)), key(0) {
  const auto mix = [&](std::uint64_t value) { key = mix_bits(key + value); };
  for (const auto& [id, own] : *modules) {
    for (const int part : {static_cast<int>(id.name), id.layer, id.expert, own.parts}) mix(part);
    const Lora lora = own.lora.value_or(Lora());
    mix(std::bit_cast<std::uint32_t>(lora.scale));
    for (const TokenId token : own.tokens) mix(token);
    for (const Value& value :
         {own.weight, own.bias, own.token_rows, lora.a, lora.b, lora.bias, lora.magnitude}) {
      // A few rows at a time, since an adapter may hold a whole embedding.
      constexpr std::int64_t kRows = 256;
      mix(value.data.rows());
      for (std::int64_t first = 0; first < value.data.rows(); first += kRows) {
        const Tensor rows = value.data.slice(first, std::min(kRows, value.data.rows() - first));
        const std::vector<char> bytes = rows.backend().download<char>(rows);
        mix(std::hash<std::string_view>()({bytes.data(), bytes.size()}));
      }
    }
  }
  key |= 1;
}

Engine::Engine(Backend& backend, Decoder& decoder, CacheFormat cache, const EngineLimits& limits,
               Speculation speculation)
    : backend_(backend),
      decoder_(decoder),
      context_(limits.context),
      cache_(backend, decoder.spec(), cache, limits.cache),
      cache_manager_(StateGroups(decoder.spec().states()), limits.cache,
                     decoder.spec().switch_length()),
      builder_(backend, limits.batch.batch_tokens,
               std::min(limits.batch.batch_sequences, limits.batch.batch_tokens),
               static_cast<int>(divide_up(limits.context, kKvBlockTokens)),
               cache_manager_.groups()),
      scheduler_(limits.batch, cache_manager_),
      max_draft_tokens_(speculation.max_draft_tokens) {
  KBIT_CHECK(cache_manager_.can_hold(limits.context, limits.batch.batch_tokens));
  std::vector<std::unique_ptr<Drafter>> drafters;
  if (speculation.prompt_lookup) drafters.push_back(std::make_unique<PromptLookup>());
  if (speculation.draft_model) drafters.push_back(std::move(speculation.draft_model));
  if (drafters.empty()) return;
  speculator_.emplace(std::move(drafters), std::move(speculation.clock));
  draft_requests_.reserve(kMaxDraftedSequences);
  sampled_jobs_.reserve(kMaxVerifiedRows);
  sample_requests_.reserve(kMaxVerifiedRows);
  integers_.reserve(kMaxVerifiedRows);
  events_.reserve(kMaxVerifiedRows);
}

void Engine::check(const Request& request) const {
  const bool only_prefills = request.on_hidden || request.pooling;
  KBIT_CHECK(!only_prefills || request.max_tokens == 0);
  const DecoderSpec& spec = decoder_.spec();
  if (spec.head.labels != 0 && !only_prefills) {
    throw error(
        "the model is a classifier, a reward model or an embedding model, so it has no LM head and "
        "cannot generate text")
        .cure("use a language model, or classify or embed texts with `kbit serve` or from Python");
  }
  if (request.prompt.empty()) throw error("the prompt has no tokens").cure("give it some text");
  if (request.pooling && request.pooling->first_position >= std::ssize(request.prompt)) {
    throw error("an input has no tokens besides its prompt's, which the model does not pool")
        .cure("give it some text");
  }
  if (request.max_tokens < 0) {
    throw error("--max-tokens is {}", request.max_tokens).cure("set it to 0 or more");
  }
  const int answer = request.max_tokens > 0 ? 1 : 0;
  if (std::ssize(request.prompt) + answer > context_) {
    throw error("the prompt has {} tokens, but the context holds {}{}", request.prompt.size(),
                context_, answer > 0 ? ", the answer included" : "")
        .cure("shorten the prompt, or {}",
              context_ < spec.max_positions
                  ? format_message("raise --max-model-len (up to {})", spec.max_positions)
                  : "choose a model with a longer context");
  }
  const auto check_id = [&](TokenId id) {
    if (id < 0 || id >= spec.vocab_size) {
      throw error("token id {} is outside the model's vocabulary of {}", id, spec.vocab_size)
          .cure("use the tokenizer that the model was trained with");
    }
  };
  for (const TokenId id : request.prompt) check_id(id);
  for (const auto& [id, bias] : request.adjustments.bias) check_id(id);
}

RequestId Engine::submit(Request request) {
  check(request);
  Job job;
  job.id = next_id_++;
  job.limit = static_cast<int>(
      std::min<std::int64_t>(context_, std::ssize(request.prompt) + request.max_tokens));
  job.needs_whole_prompt = request.on_hidden || request.scores_prompt ||
                           (request.pooling && request.pooling->needs_all_tokens());
  job.uses_prefix_cache = request.use_prefix_cache && !job.needs_whole_prompt;
  job.adapter = request.adapter ? request.adapter->key : 0;
  job.cache_scope = request.cache_scope;
  job.prompt_length = static_cast<int>(request.prompt.size());
  if (request.grammar) job.matcher.emplace(*request.grammar);
  if (request.thinking_budget) job.thinking.emplace(*request.thinking_budget);
  if (request.tokenizer) {
    job.detokenizer.emplace(request.tokenizer, request.prompt, request.skip_special_tokens);
    job.stop.emplace(request.stop);
  }
  job.tokens = std::move(request.prompt);
  job.tokens.reserve(job.limit);
  job.block_tables.resize(cache_manager_.groups());
  for (std::vector<BlockId>& table : job.block_tables)
    table.reserve(divide_up(job.limit, kKvBlockTokens));
  job.request = std::move(request);

  const RequestId id = job.id;
  scheduler_.add(jobs_.emplace(id, std::move(job)).first->second);
  return id;
}

void Engine::cancel(RequestId id) {
  const auto found = jobs_.find(id);
  if (found == jobs_.end()) return;
  scheduler_.remove(found->second);
  if (speculator_) speculator_->release(found->second);
  jobs_.erase(found);
}

std::span<const Event> Engine::step() {
  events_.clear();
  const bool may_speculate = speculator_ && busy() && only_decodes();
  if (may_speculate) propose_drafts();
  const std::span<const Chunk> chunks = scheduler_.plan();
  if (chunks.empty()) return events_;
  token_adapters_.clear();
  output_adapters_.clear();
  for (const Chunk& chunk : chunks) {
    const auto& job = static_cast<const Job&>(*chunk.sequence);
    builder_.add(job.tokens, job.computed, chunk.tokens, job.block_tables, outputs_of(chunk));
    if (cache_manager_.has_slots()) builder_.add_state(job.recurrent.slot, job.recurrent.saves);
    append_rows(token_adapters_, adapter_of(job), chunk.tokens);
    append_rows(output_adapters_, adapter_of(job), outputs_of(chunk));
  }
  const auto decodes = [](const Chunk& chunk) {
    return chunk.tokens == 1 + chunk.sequence->draft_tokens;
  };
  if (std::ranges::all_of(chunks, decodes)) backend_.begin_step();
  Batch batch = builder_.build();
  batch.adapters = token_adapters_;
  batch.output_adapters = output_adapters_;
  generate(chunks, decoder_.forward(batch, cache_));
  if (may_speculate) speculator_->commit();
  for (const Event& event : events_) {
    if (event.finish != Finish::none) cancel(event.request);
  }
  return events_;
}

bool Engine::only_decodes() const {
  return scheduler_.waiting() == 0 && scheduler_.running() <= kMaxDraftedSequences &&
         std::ranges::all_of(jobs_, [&](const auto& entry) {
           const Job& job = entry.second;
           return job.remaining() == 1 && job.computed >= job.prompt_length &&
                  !cache_manager_.is_stale(job);
         });
}

void Engine::propose_drafts() {
  const int sequences = scheduler_.running();
  // A draft must fit the batch's token budget, so that it is never split into chunks.
  const int longest = std::min(max_draft_tokens_, scheduler_.limits().batch_tokens / sequences - 1);
  draft_requests_.clear();
  for (auto& [id, job] : jobs_) {
    if (!job.request.use_speculation) continue;
    draft_requests_.push_back(
        {.sequence = &job,
         .max_draft_tokens = std::min({longest, cache_manager_.max_draft_tokens(job, sequences),
                                       job.limit - 1 - job.length()}),
         .limit = job.limit,
         .sampling = job.request.sampling,
         .adjustments = &job.request.adjustments,
         .matcher = job.matcher ? &*job.matcher : nullptr,
         .trie = job.request.trie.get()});
  }
  speculator_->propose(draft_requests_, sequences);
}

const Adapter* Engine::adapter_of(const Job& job) {
  return job.request.adapter ? job.request.adapter->modules.get() : nullptr;
}

int Engine::outputs_of(const Chunk& chunk) {
  const auto& job = static_cast<const Job&>(*chunk.sequence);
  // A preempted sequence computes some tokens twice, but reports them once.
  if (job.reports_prompt()) return std::max(0, job.computed + chunk.tokens - job.reported);
  const bool needs_last = job.request.max_tokens > 0 || job.request.pooling;
  return needs_last && chunk.tokens == job.remaining() ? 1 + job.draft_tokens : 0;
}

void Engine::generate(std::span<const Chunk> chunks, const Tensor& hidden) {
  sampled_jobs_.clear();
  sample_requests_.clear();
  integers_.clear();
  output_adapters_.clear();
  int row = 0;
  for (const Chunk& chunk : chunks) {
    auto& job = static_cast<Job&>(*chunk.sequence);
    const int rows = outputs_of(chunk);
    if (rows > 0 && job.request.pooling)
      pool(job, job.computed + chunk.tokens - rows, hidden.slice(row, rows));
    if (rows > 0 && job.reports_prompt()) report_prompt(job, hidden.slice(row, rows));
    row += rows;
    if (chunk.tokens < job.remaining() || job.request.max_tokens == 0) {
      cache_manager_.commit(job, chunk.tokens);
      if (job.remaining() == 0) events_.push_back(end_of_prefill(job));
      continue;
    }
    for (int later = job.draft_tokens; later >= 0; --later) {
      sampled_jobs_.push_back(&job);
      sample_requests_.push_back(
          {job.request.sampling, {job.tokens.begin(), job.tokens.end() - later}});
      integers_.push_back(row - 1 - later);
    }
    append_rows(output_adapters_, adapter_of(job), 1 + job.draft_tokens);
  }
  if (sampled_jobs_.empty()) return;

  const Tensor rows = backend_.temporary(DType::int32, std::ssize(integers_), 1);
  backend_.write(rows, integers_.data());
  sample(backend_.gather_rows(hidden, rows));
  for (int i = 0; i < std::ssize(sampled_jobs_); ++i) {
    if (i == 0 || sampled_jobs_[i] != sampled_jobs_[i - 1]) accept(i);
  }
  device_logits_ = {};
  tempered_logits_ = {};
}

void Engine::accept(int row) {
  Job& job = *sampled_jobs_[row];
  const int draft_tokens = std::exchange(job.draft_tokens, 0);
  std::array<TokenId, kMaxDraftTokens> draft{};
  std::ranges::copy(std::span(job.tokens).last(draft_tokens), draft.begin());
  // The rows' histories stay valid: the tokens never move, and accepted ones are appended again.
  job.tokens.resize(job.tokens.size() - draft_tokens);
  const int certain = job.remaining();
  int accepted = 0;
  for (;; ++accepted) {
    Event& event = events_.emplace_back(extend(job, token_at(row + accepted)));
    if (job.request.logprobs) event.logprobs = std::move(logprobs_[row + accepted]);
    if (logprob_temperature_) event.sampling_logprob = -sampling_losses_[row + accepted];
    if (accepted == draft_tokens || event.token != draft[accepted] || event.finish != Finish::none)
      break;
  }
  cache_manager_.commit(job, certain + accepted);
  events_.back().draft_tokens = draft_tokens;
  events_.back().accepted_tokens = accepted;
  accepted_tokens_ += accepted;
}

void Engine::report_prompt(Job& job, const Tensor& hidden) {
  if (job.request.on_hidden) job.request.on_hidden(job.reported, hidden);
  const int first = std::exchange(job.reported, job.reported + hidden.rows());
  if (!job.request.scores_prompt) return;
  constexpr int kRowsAtOnce = 32;
  logits_.resize(decoder_.spec().vocab_size);
  // The prompt's last hidden state predicts the answer, so it scores no prompt token.
  const int end = std::min(job.reported, job.prompt_length - 1);
  for (int position = first; position < end; position += kRowsAtOnce) {
    const AdapterSegment run{adapter_of(job), 0, std::min(kRowsAtOnce, end - position)};
    const Tensor logits = decoder_.logits(hidden.slice(position - first, run.rows), {&run, 1});
    for (int i = 0; i < run.rows; ++i) {
      backend_.read(logits.slice(i, 1), logits_.data());
      job.prompt_logprobs.push_back(
          logprobs_of(logits_, job.tokens[position + i + 1], *job.request.logprobs));
    }
  }
}

void Engine::pool(Job& job, int position, const Tensor& hidden) {
  const Pooling& pooling = *job.request.pooling;
  const AdapterSegment rows{adapter_of(job), 0, hidden.rows()};
  job.pooler.add(pooling, position,
                 pooling.applies_head ? decoder_.logits(hidden, {&rows, 1}) : hidden);
}

Event Engine::end_of_prefill(Job& job) const {
  Event event = event_for(job, kNoToken, Finish::length);
  if (!job.request.pooling) return event;
  // The decoder has multiplied the hidden states by the LM head's scale.
  event.pooled = job.pooler.result(decoder_.spec().head.scale);
  const auto is_finite = [](float value) { return std::isfinite(value); };
  event.finish = std::ranges::all_of(event.pooled, is_finite) ? Finish::stop : Finish::failed;
  return event;
}

void Engine::sample(const Tensor& hidden) {
  const bool keeps_any = std::ranges::any_of(sampled_jobs_, &Job::keeps_logits);
  if (!keeps_any && !logprob_temperature_ &&
      std::ranges::none_of(sampled_jobs_, &Job::edits_logits)) {
    backend_.read(decoder_.select_tokens(hidden, sample_requests_, output_adapters_),
                  integers_.data());
    sampled_rows_ = static_cast<int>(sampled_jobs_.size());
    return;
  }
  device_logits_ = decoder_.logits(hidden, output_adapters_);
  logits_.resize((keeps_any ? kKeptRows + 1 : 1) * device_logits_.cols());
  logprobs_.assign(sampled_jobs_.size(), std::nullopt);
  if (logprob_temperature_) {
    tempered_logits_ = backend_.scale_add(device_logits_, 1 / *logprob_temperature_, {});
    sampling_losses_.assign(sampled_jobs_.size(), 0);
  }
  sampled_rows_ = 0;
}

TokenId Engine::token_at(int row) {
  if (row >= sampled_rows_) sampled_rows_ = sample_on_host(row);
  return integers_[row];
}

int Engine::sample_on_host(int first) {
  const Tensor& logits = device_logits_;
  const size_t vocabulary = logits.cols();
  const std::span edited = std::span(logits_).first(vocabulary);
  const auto kept_row = [&](int i) {
    return std::span(logits_).subspan((1 + i) * vocabulary, vocabulary);
  };
  int end = first;
  for (int kept = 0; end < std::ssize(sampled_jobs_) && kept < kKeptRows; ++end) {
    if (end > first && sampled_jobs_[end] == sampled_jobs_[end - 1]) break;
    const Tensor row = logits.slice(end, 1);
    if (sampled_jobs_[end]->keeps_logits()) backend_.read(row, kept_row(kept++).data());
    if (!sampled_jobs_[end]->edits_logits()) continue;
    backend_.read(row, edited.data());
    edit_logits(*sampled_jobs_[end], sample_requests_[end], edited);
    backend_.write(row, edited.data());
  }
  const Tensor ids = backend_.sample(logits.slice(first, end - first),
                                     std::span(sample_requests_).subspan(first, end - first));
  backend_.read(ids, &integers_[first]);
  if (logprob_temperature_) score_sampled(first, ids);
  for (int row = first, kept = 0; row < end; ++row) {
    const std::optional<int> top = sampled_jobs_[row]->request.logprobs;
    if (!top) continue;
    const std::span<const float> own = kept_row(kept++);
    if (integers_[row] != kNoToken) logprobs_[row] = logprobs_of(own, integers_[row], *top);
  }
  return end;
}

void Engine::score_sampled(int first, const Tensor& ids) {
  // A row without a token has failed, and any valid id serves as its target.
  std::vector<TokenId> targets(&integers_[first], &integers_[first] + ids.rows());
  std::ranges::replace(targets, kNoToken, 0);
  backend_.write(ids, targets.data());
  const Tensor losses = backend_.temporary(DType::float32, ids.rows(), 2);
  backend_.cross_entropy(tempered_logits_.slice(first, ids.rows()), ids, losses, 0);
  const std::vector<TokenScore> scores = backend_.download<TokenScore>(losses);
  std::ranges::transform(scores, sampling_losses_.begin() + first, &TokenScore::loss);
}

void Engine::edit_logits(Job& job, SampleRequest& row, std::span<float> logits) {
  const Request& request = job.request;
  adjust_logits(logits, request.adjustments, std::exchange(row.sampling.repetition_penalty, 1),
                row.history, job.prompt_length);
  std::vector<std::pair<TokenId, float>> ends;
  for (const TokenId id : request.end_ids) {
    if (id >= 0 && id < std::ssize(logits) && (!job.matcher || job.matcher->may_end()))
      ends.emplace_back(id, job.is_below_min_tokens() ? -HUGE_VALF : logits[id]);
  }
  if (job.matcher) mask_logits(logits, job.matcher->allowed_tokens(*request.trie));
  for (const auto& [id, logit] : ends) logits[id] = logit;
  if (job.thinking) job.thinking->force(logits);
}

Event Engine::event_for(Job& job, TokenId token, Finish finish) {
  return {.request = job.id,
          .token = token,
          .finish = finish,
          .cached_tokens = job.cached,
          .prompt_logprobs = std::exchange(job.prompt_logprobs, {})};
}

Event Engine::extend(Job& job, TokenId token) {
  if (token == kNoToken) return event_for(job, token, Finish::failed);
  Event event = event_for(job, token, Finish::none);
  const Request& request = job.request;
  const bool may_stop = !job.is_below_min_tokens();
  job.tokens.push_back(token);
  // Where the grammar cannot end, an end token counts as ordinary text.
  const bool is_end =
      std::ranges::count(request.end_ids, token) > 0 && (!job.matcher || job.matcher->may_end());
  if (std::ssize(job.tokens) == job.limit) event.finish = Finish::length;
  if (job.matcher && !is_end && !job.matcher->advance(request.trie->bytes_of(token)))
    fail_check("the mask allows only what the grammar does", __FILE__, __LINE__);
  if (is_end || (job.matcher && job.matcher->must_end())) event.finish = Finish::stop;
  if (!job.detokenizer || !job.stop) return event;

  std::string piece;
  if (!is_end) {
    const bool is_shown = std::ranges::count(request.shown_ids, token) > 0;
    piece = is_shown ? job.detokenizer->push_shown(token) : job.detokenizer->push(token);
    job.text_bytes += piece.size();
    if (is_shown)
      event.shown = {job.text_bytes - request.tokenizer->spelling(token).size(), job.text_bytes};
  }
  if (job.thinking) job.thinking->push(token, piece, event.shown);
  if (event.finish != Finish::none) piece += job.detokenizer->finish();
  event.text = job.stop->push(piece, may_stop);
  event.stop_string = job.stop->match();
  if (event.stop_string) {
    event.finish = Finish::stop;
  } else if (event.finish != Finish::none) {
    event.text += job.stop->finish();
  }
  return event;
}

}  // namespace kbit
