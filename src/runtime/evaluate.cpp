#include <algorithm>
#include <cmath>

#include "base/progress.h"
#include "formats/output.h"
#include "formats/safetensors.h"
#include "runtime/kl_divergence.h"
#include "runtime/model_state.h"

namespace kbit {
namespace {

/// Consecutive windows of `context` ids, each led by `start`. A short last one is dropped, unless
/// it is the only one.
std::vector<std::vector<TokenId>> cut_windows(std::span<const TokenId> ids,
                                              std::span<const TokenId> start,
                                              const EvalOptions& options) {
  const size_t length = std::min(ids.size(), options.context - start.size());
  if (length == 0 || start.size() + length < 2) {
    throw error("the text has {} tokens, too few to score", ids.size()).cure("give a longer text");
  }
  size_t count = ids.size() / length;
  if (options.max_windows > 0) count = std::min<size_t>(count, options.max_windows);
  std::vector<std::vector<TokenId>> windows(count, {start.begin(), start.end()});
  for (size_t i = 0; i < count; ++i) {
    const auto part = ids.subspan(i * length, length);
    windows[i].insert(windows[i].end(), part.begin(), part.end());
  }
  return windows;
}

void check_options(const EvalOptions& options, int least_context, int most_context) {
  if (options.context < least_context || options.context > most_context) {
    throw error("--context is {}, but a window of this model takes {} to {} tokens",
                options.context, least_context, most_context)
        .cure("choose a size in that range");
  }
  if (options.max_windows < 0) {
    throw error("--max-windows is {}", options.max_windows)
        .cure("set it to 1 or more, or 0 for all");
  }
}

}  // namespace

void Model::State::prefill(
    std::span<const TokenId> ids,
    const std::function<void(int position, const Tensor& hidden)>& on_hidden) {
  // Chunks are small, so that their logits take little memory.
  constexpr std::int64_t kRows = 64;
  EngineCall call(*this);
  call.submit(
      {.prompt = {ids.begin(), ids.end()}, .on_hidden = [&](int position, const Tensor& hidden) {
         for (int row = 0; row < hidden.rows(); row += kRows) {
           on_hidden(position + row, hidden.slice(row, std::min(kRows, hidden.rows() - row)));
         }
       }});
  while (call.busy()) call.step();
}

Tensor Model::State::hidden_states(std::span<const TokenId> ids) {
  Tensor all = backend->allocate(DType::float32, std::ssize(ids), decoder->spec().hidden_size);
  prefill(ids, [&](int position, const Tensor& hidden) {
    backend->write(all.slice(position, hidden.rows()), backend->download<float>(hidden).data());
  });
  return all;
}

std::vector<float> Model::State::logits_of(const Tensor& hidden) const {
  const AdapterSegment rows{adapter_modules(), 0, hidden.rows()};
  return backend->download<float>(decoder->logits(hidden, {&rows, 1}));
}

std::vector<float> Model::State::logits(std::span<const TokenId> ids) {
  source->require_language_model("give logits over the vocabulary");
  std::vector<float> all;
  prefill(ids, [&](int position, const Tensor& hidden) {
    const size_t width = info.vocab_size;
    all.resize(ids.size() * width);
    std::ranges::copy(logits_of(hidden), &all[position * width]);
  });
  return all;
}

Evaluation Model::State::evaluate(std::string_view text, const EvalOptions& options) {
  source->require_language_model("have a perplexity");
  const text::Tokenizer& own_tokenizer = *require_tokenizer().state_->tokenizer;
  const auto starts = static_cast<int>(own_tokenizer.start_ids().size());
  const int first_scored = std::max(1, starts);
  check_options(options, first_scored + 1, info.context);
  std::optional<OutputFile> output;
  if (!options.save_logits.empty()) {
    Inputs inputs = source->inputs({options.text_file});
    if (!options.against.empty())
      std::ranges::copy(ModelFiles::open(options.against, {}).paths(), std::back_inserter(inputs));
    output.emplace(options.save_logits, options.overwrite, inputs);
  }
  const std::vector<TokenId> ids = own_tokenizer.encode(text, false);
  const auto windows = cut_windows(ids, own_tokenizer.start_ids(), options);
  const std::int64_t length = std::ssize(windows.front());

  const std::unique_ptr<State> other =
      options.against.empty() ? nullptr : load_to_compare(options.against, length);
  // Both score the same ids, so the other tokenizer need not split the text alike.
  if (other && (other->info.vocab_size != info.vocab_size ||
                other->require_tokenizer().state_->tokenizer->detokenize(ids, false) !=
                    own_tokenizer.detokenize(ids, false))) {
    throw error("{} has another vocabulary or tokenizer, so its predictions cannot be compared",
                options.against)
        .cure("give --against the model that this one was made from");
  }

  std::optional<SafetensorsWriter> file;
  if (output) {
    file.emplace(output->path(),
                 std::vector<TensorHeader>{
                     {"input_ids", DType::int64, {std::ssize(windows), length}},
                     {"logits", DType::float32, {std::ssize(windows), length, info.vocab_size}}});
    for (const auto& window : windows) {
      const std::vector<std::int64_t> wide(window.begin(), window.end());
      file->write(std::as_bytes(std::span(wide)));
    }
  }

  Evaluation result{.windows = std::ssize(windows)};
  Progress progress("windows", windows.size(), Progress::Unit::items);
  KlDivergence divergence;
  for (const auto& window : windows) {
    const Tensor their_hidden = other ? other->hidden_states(window) : Tensor();
    prefill(window, [&](int position, const Tensor& hidden) {
      const auto ours = file || other ? logits_of(hidden) : std::vector<float>();
      if (file) file->write(std::as_bytes(std::span(ours)));
      // The state at position p predicts the token at p + 1.
      const std::int64_t first = std::max(position, first_scored - 1);
      const std::int64_t count = std::min(position + hidden.rows(), length - 1) - first;
      if (count <= 0) return;
      const auto targets = std::span(window).subspan(first + 1, count);
      const Tensor losses = decoder->token_losses(hidden.slice(first - position, count),
                                                  backend->upload(targets), adapter_modules());
      for (const TokenScore score : backend->download<TokenScore>(losses))
        result.loss += score.loss;
      result.tokens += count;
      if (!other) return;
      const std::vector<float> theirs = other->logits_of(their_hidden.slice(first, count));
      const size_t width = info.vocab_size;
      for (std::int64_t i = 0; i < count; ++i) {
        divergence.add(std::span(theirs).subspan(i * width, width),
                       std::span(ours).subspan((first - position + i) * width, width), targets[i]);
      }
    });
    if (!std::isfinite(result.loss)) throw not_finite_error();
    progress.advance(1);
  }
  if (other) result.against = divergence.result();
  if (other && !std::isfinite(result.against->kl)) throw not_finite_error();
  if (file) file->commit();
  if (output) output->commit();
  result.loss /= static_cast<double>(result.tokens);
  result.perplexity = std::exp(result.loss);
  return result;
}

}  // namespace kbit
