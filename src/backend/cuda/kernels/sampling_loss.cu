#include <cfloat>

#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/sampling_loss.h"
#include "backend/cuda/kernels/vec8.h"

namespace kbit::cuda {
namespace {

constexpr int kLogitsThreads = 512;
using LogitsBlock = Block<kLogitsThreads>;

/// Calls `visit(id, logit)` for this thread's part of the block's row.
template <class Visitor>
KBIT_DEVICE void for_logits(const LogitsBlock& threads, const Rows& logits, int vocabulary,
                            const Visitor& visit) {
  for_each_vec8(threads, vocabulary, [&](int first) {
    const Vec8 z = load_vec8(logits, block_index().x, first, vocabulary);
    each([&](int i) {
      if (first + i < vocabulary) visit(first + i, z[i]);
    });
  });
}

struct SamplerMemory {
  LogitsBlock threads;
  int counts[256];
};

/// Samples without sorting. It draws among all tokens that top-k and min-p keep, and whenever top-p
/// rejects the winner, among those above it. The noise stays the same, so that ends with the best
/// of the tokens that top-p keeps.
class Sampler {
 public:
  KBIT_DEVICE Sampler(const Sample& a, SamplerMemory& shared)
      : a_(a), shared_(shared), rule_(a.rules[block_index().x]) {}

  KBIT_DEVICE TokenId choose() {
    const SamplingParams& sampling = rule_.sampling;
    penalize();
    top_ = {-HUGE_VALF, 0};
    visit([&](int id, float z) { top_ = ArgMax()(top_, {is_nan(z) ? HUGE_VALF : z, id}); });
    top_ = shared_.threads.reduce(top_, ArgMax());
    if (!is_finite(top_.score)) return kNoToken;
    if (sampling.temperature == 0) return top_.index;

    inverse_temperature_ = 1 / sampling.temperature;
    const bool has_top_k = sampling.top_k > 0 && sampling.top_k < a_.vocabulary;
    const float least = has_top_k ? logit_of_rank(sampling.top_k) : -HUGE_VALF;
    for (float refused = -HUGE_VALF;;) {
      const TokenId winner = draw(least, refused);
      refused = load_value(a_.logits, block_index().x, winner);
      if (sampling.top_p >= 1 || refused == top_.score) return winner;
      if (mass_above(refused, least) < sampling.top_p) return winner;
    }
  }

 private:
  template <class Visitor>
  KBIT_DEVICE void visit(const Visitor& visitor) const {
    for_logits(shared_.threads, a_.logits, a_.vocabulary, visitor);
  }

  KBIT_DEVICE float score(float z) const {
    return z == top_.score ? 0 : (z - top_.score) * inverse_temperature_;
  }

  KBIT_DEVICE void penalize() const {
    auto* z = reinterpret_cast<float*>(a_.logits.at(block_index().x, 0));
    for (int i = thread_index(); i < rule_.penalized_count; i += kLogitsThreads) {
      const TokenId id = a_.penalized[rule_.first_penalized + i];
      z[id] = penalized(z[id], rule_.sampling.repetition_penalty);
    }
    sync_block();
  }

  /// An integer key that rises with the logit, and is the same for both zeros.
  KBIT_DEVICE static std::uint32_t order_of(float z) {
    const std::uint32_t word = as_word(z);
    return z < 0 ? ~word : word | 0x80000000;
  }

  /// The logit of that rank, where the largest has rank 1, by radix select a byte at a time.
  KBIT_DEVICE float logit_of_rank(int rank) const {
    std::uint32_t found = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      if (thread_index() < 256) shared_.counts[thread_index()] = 0;
      sync_block();
      visit([&](int, float z) {
        const std::uint32_t digit = (order_of(z) ^ found) >> shift;
        if (digit < 256) atomic_add(&shared_.counts[digit], 1);
      });
      sync_block();
      std::uint32_t digit = 255;
      for (; rank > shared_.counts[digit]; --digit) rank -= shared_.counts[digit];
      found |= digit << shift;
      sync_block();
    }
    return as_float(found >> 31 != 0 ? found & 0x7FFFFFFF : ~found);
  }

  KBIT_DEVICE double noisy_score(float z, std::uint32_t noise) const {
    return (static_cast<double>(z) - top_.score) / rule_.sampling.temperature -
           log(-log1p(-(noise + 0.5) * 0x1p-32));
  }

  KBIT_DEVICE TokenId draw(float least, float refused) const {
    const float least_score = logf(rule_.sampling.min_p);
    Ranked<double> best{noisy_score(top_.score, token_noise(rule_.noise_key, top_.index)),
                        top_.index};
    auto to_beat = static_cast<float>(best.score);
    visit([&](int id, float z) {
      if (z < least || z <= refused || score(z) < least_score) return;
      // Most cards are slow at doubles, and the bound on `gumbel` rules out nearly every token.
      const std::uint32_t noise = token_noise(rule_.noise_key, id);
      if (expf(score(z) - to_beat + 0.01F) < static_cast<float>(noise) * 0x1p-32F) return;
      best = ArgMax()(best, {noisy_score(z, noise), id});
      to_beat = static_cast<float>(best.score);
    });
    return shared_.threads.reduce(best, ArgMax()).index;
  }

  /// The probability of the tokens above `logit`, among the tokens from `least` up.
  KBIT_DEVICE float mass_above(float logit, float least) const {
    float above = 0;
    float all = 0;
    visit([&](int, float z) {
      const float mass = z >= least ? expf(score(z)) : 0;
      all += mass;
      above += z > logit ? mass : 0;
    });
    above = shared_.threads.reduce(above, Sum());
    return above / shared_.threads.reduce(all, Sum());
  }

  const Sample& a_;
  SamplerMemory& shared_;
  SampleRule rule_;
  Ranked<float> top_{};
  float inverse_temperature_ = 0;
};

KBIT_DEVICE void sample(const Sample& a, SamplerMemory& shared) {
  const TokenId id = Sampler(a, shared).choose();
  if (thread_index() == 0) a.ids[block_index().x] = id;
}

KBIT_DEVICE void cross_entropy(const CrossEntropy& a, LogitsBlock& threads) {
  const int row = block_index().x;
  const TokenId target = a.targets[row];
  const float target_logit = load_value(a.logits, row, target);
  // An online softmax finds the maximum and the sum in one pass.
  float own_top = -FLT_MAX;
  float total = 0;
  // As in argmax, the lowest id wins a tie.
  float earlier_ties = 0;
  for_logits(threads, a.logits, a.vocabulary, [&](int id, float z) {
    if (id < target && z == target_logit) earlier_ties = 1;
    const float mass = expf(-fabsf(z - own_top));
    total = z > own_top ? total * mass + 1 : total + mass;
    own_top = greater(own_top, z);
  });
  const float top = threads.reduce(own_top, Max());
  total = threads.reduce(total * expf(own_top - top), Sum());
  earlier_ties = threads.reduce(earlier_ties, Sum());
  float* const results = a.losses + a.loss_cols * row;
  if (thread_index() == 0) {
    results[0] = top - target_logit + logf(total);
    results[1] = top == target_logit && earlier_ties == 0 ? 1 : 0;
  }
  if (a.loss_cols > 2) {
    float weighted = 0;
    float plain = 0;
    for_logits(threads, a.logits, a.vocabulary, [&](int, float z) {
      // The bound keeps a logit of -infinity from giving 0 times infinity.
      const float gap = greater(z - top, -80.0F);
      weighted += expf(gap) * gap;
      plain += z;
    });
    weighted = threads.reduce(weighted, Sum());
    plain = threads.reduce(plain, Sum());
    if (thread_index() == 0) {
      results[2] = logf(total) - weighted / total;
      results[3] = plain / static_cast<float>(a.vocabulary);
    }
  }
  if (a.weight == 0) return;
  const float factor = a.weight / total;
  for_each_vec8(threads, a.vocabulary, [&](int first) {
    Vec8 z = load_vec8(a.logits, row, first, a.vocabulary);
    each([&](int i) { z[i] = factor * (expf(z[i] - top) - (first + i == target ? total : 0)); });
    store_vec8(a.logits, row, first, a.vocabulary, z);
  });
}

/// The log-softmax of the block's row at a temperature.
class LogSoftmax {
 public:
  KBIT_DEVICE LogSoftmax(const TeacherDivergence& a, const Rows& logits, LogitsBlock& threads)
      : factor_(a.inverse_temperature) {
    for_logits(threads, logits, a.vocabulary, [&](int, float z) { top_ = greater(top_, z); });
    top_ = threads.reduce(top_, Max());
    float total = 0;
    for_logits(threads, logits, a.vocabulary, [&](int, float z) { total += expf((*this)(z)); });
    log_total_ = logf(threads.reduce(total, Sum()));
  }

  KBIT_DEVICE float operator()(float z) const { return (z - top_) * factor_ - log_total_; }

 private:
  float factor_;
  float top_ = -FLT_MAX;
  float log_total_ = 0;
};

KBIT_DEVICE void teacher_divergence(const TeacherDivergence& a, LogitsBlock& threads) {
  const int row = block_index().x;
  const LogSoftmax student(a, a.logits, threads);
  const LogSoftmax teacher(a, a.teacher_logits, threads);
  const bool is_mixed = a.beta != 0 && a.beta != 1;
  // Calls `visit(i, log p, log q, log m)` for the eight logits from `first` on.
  const auto for_eight = [&](int first, const auto& visit) {
    const Vec8 z = load_vec8(a.logits, row, first, a.vocabulary);
    const Vec8 theirs = load_vec8(a.teacher_logits, row, first, a.vocabulary);
    each([&](int i) {
      if (first + i >= a.vocabulary) return;
      const float log_p = student(z[i]);
      const float log_q = teacher(theirs[i]);
      const float top = greater(log_p, log_q);
      float log_m = a.beta == 0 ? log_p : log_q;
      if (is_mixed)
        log_m = top + logf(a.beta * expf(log_q - top) + (1 - a.beta) * expf(log_p - top));
      visit(i, log_p, log_q, log_m);
    });
  };
  float student_kl = 0;
  float teacher_kl = 0;
  float entropy = 0;
  for_each_vec8(threads, a.vocabulary, [&](int first) {
    for_eight(first, [&](int, float log_p, float log_q, float log_m) {
      student_kl += expf(log_p) * (log_p - log_m);
      teacher_kl += expf(log_q) * (log_q - log_m);
      entropy -= expf(log_p) * log_p;
    });
  });
  student_kl = threads.reduce(student_kl, Sum());
  teacher_kl = threads.reduce(teacher_kl, Sum());
  entropy = threads.reduce(entropy, Sum());
  const float student_factor = is_mixed ? 1 - a.beta : 1;
  if (thread_index() == 0) {
    a.losses[2 * row] = student_factor * student_kl + (is_mixed ? a.beta : 1) * teacher_kl;
    a.losses[2 * row + 1] = entropy;
  }
  if (a.weight == 0) return;
  const float factor = a.weight * a.inverse_temperature * student_factor;
  for_each_vec8(threads, a.vocabulary, [&](int first) {
    Vec8 gradient{};
    for_eight(first, [&](int i, float log_p, float log_q, float log_m) {
      const float p = expf(log_p);
      gradient[i] = factor * (a.beta == 0 ? p - expf(log_q) : p * (log_p - log_m - student_kl));
    });
    store_vec8(a.logits, row, first, a.vocabulary, gradient);
  });
}

}  // namespace

void add_sampling_loss_kernels(KernelTable& table) {
  add_kernel<sample, kLogitsThreads>(table);
  add_kernel<cross_entropy, kLogitsThreads>(table);
  add_kernel<teacher_divergence, kLogitsThreads>(table);
}

}  // namespace kbit::cuda
