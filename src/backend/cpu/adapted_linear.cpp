// A group of products with adapters that are being trained. All that goes row by row (the norm, the
// activation, keeping, rounding and the adapters' thin products) is done on a band of tokens while
// it is in the cache. So the widest values, those before the activation and their gradients, never
// reach memory as floats.
#include "backend/cpu/products.h"

namespace kbit::cpu {
namespace {

constexpr DType kKeptType = DType::bfloat16;
/// A multiple of the rows in a tile of every float product.
constexpr std::int64_t kBandUnit = 24;

class AdaptedProduct : TileUpdates {
 public:
  AdaptedProduct(CpuBackend& cpu, std::span<const Weights> group,
                 std::span<const LowRankFactors> terms, const LinearOptions& options,
                 std::int64_t tokens)
      : cpu_(cpu),
        machine_(cpu.machine()),
        kernels_(machine_.kernels),
        group_(group.begin(), group.end()),
        norm_(options.norm != nullptr ? *options.norm : Norm()),
        steps_{.activation = options.activation, .gated = options.gated, .cap = options.cap},
        tokens_(tokens),
        inputs_(group[0].matrix->cols()),
        input_step_(spread_step(round_up(inputs_, kBlock))) {
    for (const LowRankFactors& factors : terms) terms_.push_back({factors});
    std::int64_t column = 0;
    std::int64_t place = 0;
    for (const Weights& weights : group) {
      const auto term = std::ranges::find_if(terms, [&](const LowRankFactors& t) {
        return column >= t.column && column < t.column + t.b.rows();
      });
      members_.push_back(
          {weights.matrix->rows(), column, place, static_cast<size_t>(term - terms.begin())});
      column += weights.matrix->rows();
      place += round_up(weights.matrix->rows(), kBlock);
    }
    output_step_ = spread_step(place);
  }

  Tensor forward(const Tensor& x, const Tensor& residual, bool keeps) {
    if (keeps) kept_x_ = cpu_.temporary(kKeptType, tokens_, input_step_);
    if (keeps && steps_.activates()) kept_y_ = cpu_.temporary(kKeptType, tokens_, output_step_);
    for (Term& term : terms_) term.middle = floats(tokens_, term.rank());
    const PreparedInput input(kernels_, cpu_, Slots::in_order(tokens_, kernels_), inputs_,
                              on_cpu(*group_[0].matrix).input);
    read_input(x, input);
    LinearOptions options = steps_;
    options.residual = residual;
    Tensor y = multiply_group(machine_, x, group_, options, this, &input);
    for (Term& term : terms_) term.b_transposed = {};
    return y;
  }

  void backward(const Tensor& dy, const Tensor& dx, Into into) const {
    const Tensor d_input = dx && norm_.weight ? floats(tokens_, inputs_) : dx;
    Into next = norm_.weight ? Into::replace : into;
    std::vector<PreparedInput> gradients;
    for (size_t i = 0; dx && i < group_.size(); ++i) {
      gradients.emplace_back(kernels_, cpu_, Slots::in_order(tokens_, kernels_), members_[i].rows,
                             gradient_form(*group_[i].matrix));
    }
    read_gradient(dy, gradients, d_input, next);
    if (!terms_.empty()) next = Into::add;
    for (size_t i = 0; i < gradients.size(); ++i)
      multiply_transposed(machine_, gradients[i], group_[i], d_input,
                          std::exchange(next, Into::add));
    if (dx && norm_.weight) normalize_backward(d_input, dx, into);
  }

 private:
  struct Term : LowRankFactors {
    std::int64_t rank() const { return a.rows(); }

    /// scale * dropout(x) · aᵀ
    Tensor middle;
    Tensor b_transposed;
  };

  struct Member {
    std::int64_t rows;
    /// Where it starts among the group's outputs, and where each is padded to whole blocks.
    std::int64_t column;
    std::int64_t place;
    /// Past the last term if it has none.
    size_t term;
  };

  /// Some tokens, and a thread's room for them.
  struct Band {
    std::int64_t first;
    std::int64_t tokens;
    /// Each [tokens][input_step_].
    float* x;
    float* spare;
    /// The gradients of the products, as [tokens][output_step_], and of one term's middle.
    float* d;
    float* d_middle;
  };

  /// A term's gradients from one run of tokens after another, each as [rank][inputs or outputs].
  struct Sums {
    Tensor a;
    Tensor b;
  };

  Tensor floats(std::int64_t rows, std::int64_t cols) const {
    return cpu_.temporary(DType::float32, rows, cols);
  }

  Tensor transposed(const Tensor& x) const {
    Tensor result = floats(x.cols(), x.rows());
    cpu_.copy(View(x).transposed(), result, Into::replace);
    return result;
  }

  /// Fewer if each has many `values`, for the sake of the second-level cache.
  std::int64_t band_tokens(std::int64_t values) const {
    return std::min(values > 2048 ? kBandUnit : 2 * kBandUnit, tokens_);
  }

  static std::byte* kept_at(const Tensor& kept, std::int64_t token, std::int64_t place = 0) {
    return kept.data<std::byte>() + (token * kept.cols() + place) * size_of(kKeptType);
  }

  /// The band's input, as a term's dropout leaves it.
  const float* seen_by(const Term& term, const Band& band) const {
    if (term.dropout == 0) return band.x;
    for (std::int64_t t = 0; t < band.tokens; ++t) {
      drop_out({band.x + t * input_step_, static_cast<size_t>(inputs_)}, term.dropout,
               term.dropout_key, band.first + t, band.spare + t * input_step_);
    }
    return band.spare;
  }

  // ---- Forward ----

  void read_input(const Tensor& x, const PreparedInput& input) {
    std::vector<Tensor> a_transposed;
    for (Term& term : terms_) {
      a_transposed.push_back(transposed(term.a));
      term.b_transposed = transposed(term.b);
    }
    const auto zone = machine_.zone("inputs and adapters");
    const std::int64_t length = band_tokens(inputs_);
    const std::int64_t size = length * input_step_;
    const Scratch<float> room(cpu_, 2 * size * machine_.pool.size());
    machine_.pool.run(divide_up(tokens_, length), [&](std::int64_t task, int thread) {
      float* own = room.at(2 * size * thread);
      const Band band{task * length, std::min(length, tokens_ - task * length), own, own + size};
      for (std::int64_t t = 0; t < band.tokens; ++t)
        take_row(x, band.first + t, band.x + t * input_step_);
      for (size_t i = 0; i < terms_.size(); ++i) {
        const Term& term = terms_[i];
        const std::int64_t rank = term.rank();
        float* middle = term.middle.data<float>(band.first);
        kernels_.multiply_floats({.a = {seen_by(term, band), input_step_},
                                  .b = {a_transposed[i].data<float>(), rank},
                                  .c = middle,
                                  .c_row_step = rank,
                                  .rows = band.tokens,
                                  .cols = rank,
                                  .depth = inputs_});
        kernels_.scale_add(middle, term.scale, nullptr, band.tokens * rank, middle);
      }
      for (std::int64_t t = 0; t < band.tokens; ++t)
        input.put(band.x + t * input_step_, band.first + t);
    });
  }

  void take_row(const Tensor& x, std::int64_t token, float* row) const {
    const std::int64_t padded = round_up(inputs_, kBlock);
    std::fill(std::copy_n(x.data<float>(token), inputs_, row), row + padded, 0.0F);
    if (kept_x_) kernels_.compress(row, padded, kKeptType, kept_at(kept_x_, token));
    if (norm_.weight) kernels_.normalize(row, row_norm(norm_), row);
  }

  /// Called by `multiply_group`: adds the adapter's share to a tile, and keeps the sum.
  void apply(int part, const Product& product) const override {
    const Member& member = members_[part];
    const std::int64_t width = std::int64_t{product.strips} * kernels_.strip_rows;
    const std::int64_t first = product.first_strip * kernels_.strip_rows;
    if (member.term < terms_.size()) {
      const Term& term = terms_[member.term];
      const float* b = term.b_transposed.data<float>() + member.column - term.column + first;
      kernels_.multiply_floats({.a = {term.middle.data<float>(product.first_token), term.rank()},
                                .b = {b, term.b.rows()},
                                .c = product.out,
                                .c_row_step = width,
                                .rows = product.tokens,
                                .cols = std::min(width, member.rows - first),
                                .depth = term.rank(),
                                .adds = true});
    }
    for (std::int64_t t = 0; kept_y_ && t < product.tokens; ++t) {
      kernels_.compress(product.out + t * width, width, kKeptType,
                        kept_at(kept_y_, product.first_token + t, member.place + first));
    }
  }

  // ---- Backward ----

  /// Adds to the factors' gradients, and fills `gradients` and the adapters' share of `d_input`.
  /// Fixed runs of tokens are summed apart, so that no bit depends on the threads.
  void read_gradient(const Tensor& dy, std::span<const PreparedInput> gradients,
                     const Tensor& d_input, Into into) const {
    const auto zone = machine_.zone("gradients and adapters");
    std::int64_t rank = 1;
    for (const Term& term : terms_) rank = std::max(rank, term.rank());
    // Short runs occupy more threads, but each has sums as large as `rank` tokens' gradients.
    const std::int64_t run_tokens = round_up(rank, tokens_ < 1024 ? kBandUnit : 2 * kBandUnit);
    const std::int64_t runs = divide_up(tokens_, run_tokens);
    std::vector<Sums> sums;
    sums.reserve(terms_.size());
    for (const Term& term : terms_)
      sums.push_back(
          {floats(runs * term.rank(), inputs_), floats(runs * term.rank(), term.b.rows())});

    const std::int64_t length = band_tokens(input_step_ + output_step_);
    const Tensor room = floats(machine_.pool.size(),
                               length * (2 * input_step_ + output_step_ + round_up(rank, 16)));
    machine_.pool.run(runs, [&](std::int64_t run, int thread) {
      Band band{.x = room.data<float>(thread)};
      band.spare = band.x + length * input_step_;
      band.d = band.spare + length * input_step_;
      band.d_middle = band.d + length * output_step_;
      const std::int64_t end = std::min(tokens_, (run + 1) * run_tokens);
      for (band.first = run * run_tokens; band.first < end; band.first += length) {
        band.tokens = std::min(length, end - band.first);
        restore(band, dy);
        for (size_t i = 0; i < terms_.size(); ++i) {
          const std::int64_t row = run * terms_[i].rank();
          term_backward(i, band, sums[i].a.data<float>(row), sums[i].b.data<float>(row),
                        band.first > run * run_tokens);
          if (d_input) add_input_gradient(terms_[i], band, d_input, i > 0 ? Into::add : into);
        }
        for (std::int64_t t = 0; t < band.tokens; ++t) {
          for (size_t i = 0; i < gradients.size(); ++i)
            gradients[i].put(band.d + t * output_step_ + members_[i].place, band.first + t);
        }
      }
    });
    for (size_t i = 0; i < terms_.size(); ++i) {
      const Term& term = terms_[i];
      if (term.a_gradient) cpu_.copy(total(sums[i].a, term.rank()), term.a_gradient, Into::add);
      if (term.b_gradient)
        cpu_.copy(transposed(total(sums[i].b, term.rank())), term.b_gradient, Into::add);
    }
  }

  /// Fills the band's `d`, and its `x` if an adapter will read that.
  void restore(const Band& band, const Tensor& dy) const {
    for (std::int64_t t = 0; t < band.tokens; ++t) {
      activate_backward(dy, band.first + t, band.d + t * output_step_);
      if (terms_.empty()) continue;
      float* row = band.x + t * input_step_;
      restore_input(band.first + t, row);
      if (norm_.weight) kernels_.normalize(row, row_norm(norm_), row);
    }
  }

  void restore_input(std::int64_t token, float* row) const {
    kernels_.expand(kept_at(kept_x_, token), round_up(inputs_, kBlock), kKeptType, row);
  }

  /// Makes `d` the gradient of a token's products.
  void activate_backward(const Tensor& dy, std::int64_t token, float* d) const {
    float* from = dy.data<float>(token);
    if (!kept_y_) {
      for (const Member& m : members_) std::copy_n(from + m.column, m.rows, d + m.place);
      return;
    }
    for (size_t i = 0; i < members_.size(); ++i) {
      const Member& m = members_[i];
      kernels_.expand(kept_at(kept_y_, token, m.place), round_up(m.rows, kernels_.strip_rows),
                      kKeptType, d + m.place);
      if (group_[i].bias)
        kernels_.scale_add(group_[i].bias.data<float>(), 1, d + m.place, m.rows, d + m.place);
    }
    float* up = steps_.gated ? d + members_[1].place : nullptr;
    for (const Member& m : std::span(members_).first(steps_.gated ? 1 : members_.size())) {
      kernels_.finish_backward({.y = {d + m.place},
                                .up = {up},
                                .activation = steps_.activation,
                                .cap = steps_.cap,
                                .out = from + m.column,
                                .count = m.rows},
                               d + m.place, up);
    }
  }

  /// Fills the band's `d_middle`, and sets or `adds` to the sums of the factors' gradients.
  void term_backward(size_t index, const Band& band, float* a_sums, float* b_sums,
                     bool adds) const {
    const Term& term = terms_[index];
    const std::int64_t rank = term.rank();
    float* d_middle = band.d_middle;
    for (const Member& member : members_) {
      if (member.term != index) continue;
      const std::int64_t first = member.column - term.column;
      const Strided own{band.d + member.place, output_step_};
      kernels_.multiply_floats({.a = own,
                                .b = {term.b.data<float>(first), rank},
                                .c = d_middle,
                                .c_row_step = rank,
                                .rows = band.tokens,
                                .cols = rank,
                                .depth = member.rows,
                                .adds = first > 0});
      kernels_.multiply_floats({.a = {term.middle.data<float>(band.first), 1, rank},
                                .b = own,
                                .c = b_sums + first,
                                .c_row_step = term.b.rows(),
                                .rows = rank,
                                .cols = member.rows,
                                .depth = band.tokens,
                                .adds = adds});
    }
    kernels_.scale_add(d_middle, term.scale, nullptr, band.tokens * rank, d_middle);
    kernels_.multiply_floats({.a = {d_middle, 1, rank},
                              .b = {seen_by(term, band), input_step_},
                              .c = a_sums,
                              .c_row_step = inputs_,
                              .rows = rank,
                              .cols = inputs_,
                              .depth = band.tokens,
                              .adds = adds});
  }

  void add_input_gradient(const Term& term, const Band& band, const Tensor& d_input,
                          Into into) const {
    const bool drops = term.dropout != 0;
    kernels_.multiply_floats({.a = {band.d_middle, term.rank()},
                              .b = {term.a.data<float>(), inputs_},
                              .c = drops ? band.spare : d_input.data<float>(band.first),
                              .c_row_step = drops ? input_step_ : inputs_,
                              .rows = band.tokens,
                              .cols = inputs_,
                              .depth = term.rank(),
                              .adds = !drops && into == Into::add});
    for (std::int64_t t = 0; drops && t < band.tokens; ++t) {
      float* row = band.spare + t * input_step_;
      float* out = d_input.data<float>(band.first + t);
      drop_out({row, static_cast<size_t>(inputs_)}, term.dropout, term.dropout_key, band.first + t,
               row);
      kernels_.scale_add(row, 1, into == Into::add ? out : nullptr, inputs_, out);
    }
  }

  /// Adds the runs' sums to the first run's.
  Tensor total(const Tensor& sums, std::int64_t rank) const {
    machine_.for_each(rank, sums.rows() / rank * sums.cols(), [&](std::int64_t row, int) {
      float* sum = sums.data<float>(row);
      for (std::int64_t other = row + rank; other < sums.rows(); other += rank)
        kernels_.scale_add(sums.data<float>(other), 1, sum, sums.cols(), sum);
    });
    return sums.slice(0, rank);
  }

  void normalize_backward(const Tensor& d_input, const Tensor& dx, Into into) const {
    const auto zone = machine_.zone("norms");
    const Tensor rows = floats(machine_.pool.size(), input_step_);
    machine_.for_each(tokens_, inputs_, [&](std::int64_t token, int thread) {
      float* row = rows.data<float>(thread);
      float* out = dx.data<float>(token);
      restore_input(token, row);
      kernels_.normalize_backward(row, row_norm(norm_), d_input.data<float>(token), row);
      kernels_.scale_add(row, 1, into == Into::add ? out : nullptr, inputs_, out);
    });
  }

  CpuBackend& cpu_;
  Machine& machine_;
  const Kernels& kernels_;
  std::vector<Weights> group_;
  std::vector<Member> members_;
  std::vector<Term> terms_;
  Norm norm_;
  LinearOptions steps_;
  std::int64_t tokens_;
  std::int64_t inputs_;
  /// The lengths of a band's rows.
  std::int64_t input_step_;
  std::int64_t output_step_ = 0;

  /// Before the norm, and before the bias and the activation.
  Tensor kept_x_;
  Tensor kept_y_;
};

}  // namespace

bool CpuBackend::fuses_adapters(std::span<const Weights> group, std::int64_t rank,
                                bool is_packed) const {
  // Wider factors keep the cores busy by themselves, and their sums would crowd a band out.
  constexpr std::int64_t kMostRank = 64;
  return !is_packed && rank <= kMostRank && std::ranges::all_of(group, [&](const Weights& weights) {
    const MatrixFormat& format = weights.matrix->format();
    return !weights.gain && is_quantized(format.storage) && format.compute == Compute::fast &&
           on_cpu(*weights.matrix).input == on_cpu(*group[0].matrix).input;
  });
}

Tensor CpuBackend::adapted_linear(const Tensor& x, std::span<const Weights> group,
                                  std::span<const LowRankFactors> terms,
                                  const LinearOptions& options, LinearBackward* backward) {
  if (x.rows() == 0) {
    if (backward != nullptr) *backward = [](const Tensor&, const Tensor&, Into) {};
    return temporary(DType::float32, 0, linear_width(x, group, options));
  }
  AdaptedProduct product(*this, group, terms, options, x.rows());
  Tensor y = product.forward(x, options.residual, backward != nullptr);
  if (backward != nullptr) {
    *backward = [product = std::move(product)](const Tensor& dy, const Tensor& dx, Into into) {
      product.backward(dy, dx, into);
    };
  }
  return y;
}

}  // namespace kbit::cpu
