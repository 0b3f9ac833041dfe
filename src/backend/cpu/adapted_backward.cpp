// The backward step of adapted_linear.h. A task takes one slab of the outputs or of the inputs for
// a run of tokens, so that the factor's part and its gradient stay in the cache. Tasks depend on
// the shapes alone and are summed in order, so no bit depends on the threads.
#include <optional>

#include "backend/cpu/adapted_linear.h"
#include "backend/cpu/factors.h"
#include "backend/cpu/linear_backward.h"

namespace kbit::cpu {
namespace {

class AdaptedBackward : AdaptedProduct {
 public:
  AdaptedBackward(CpuBackend& cpu, const AdaptedProduct& product)
      : AdaptedProduct(product),
        cpu_(cpu),
        machine_(cpu.machine()),
        kernels_(machine_.kernels),
        factors_(kernels_, true) {
    for (const Term& term : terms) most_rank_ = std::max(most_rank_, term.rank());
  }

  void run(const Tensor& dy, const Tensor& dx, Into into) {
    std::optional<RoundedGradient> gradient;
    if (dx) gradient.emplace(cpu_, group, tokens);
    {
      const auto zone = machine_.zone("gradients and adapters");
      read_outputs(dy, gradient ? &*gradient : nullptr);
      read_inputs();
    }
    if (!gradient) return;
    make_input_factors();
    const Tensor d_input = norm.weight ? floats(tokens, inputs) : dx;
    multiply_transposed(machine_, *gradient, group, d_input, norm.weight ? Into::replace : into,
                        [this](const ResultTile& tile) { add_input_gradient(tile); });
    if (norm.weight) normalize_backward(d_input, dx, into);
  }

 private:
  /// The length of a row in a thread's room.
  static constexpr std::int64_t kStep = spread_step(kSlab);
  static constexpr std::int64_t kBandFloats = kBandUnit * kStep;

  /// Some values of some tokens.
  struct Patch {
    std::int64_t first;
    std::int64_t count;
    std::int64_t token;
    std::int64_t tokens;
  };

  /// Cuts the tokens only as far as it takes to occupy many threads, since each run has its own
  /// sums.
  struct Runs {
    Runs(std::int64_t tokens, std::int64_t slabs)
        : length(round_up(divide_up(tokens, divide_up(kTasks, slabs)), kBandUnit)),
          count(divide_up(tokens, length)) {}

    static constexpr std::int64_t kTasks = 32;
    std::int64_t length;
    std::int64_t count;
  };

  Tensor floats(std::int64_t rows, std::int64_t cols) const {
    return cpu_.temporary(DType::float32, rows, cols);
  }

  /// Calls `visit(band, is_later, next)` for the bands of one run, in one slab of `width` values.
  /// After the last, `next` is the first band of the next slab, which may have no values.
  template <class Visitor>
  void for_bands(const Runs& runs, std::int64_t run, std::int64_t first, std::int64_t width,
                 const Visitor& visit) const {
    const std::int64_t begin = run * runs.length;
    const std::int64_t end = std::min(tokens, begin + runs.length);
    const auto band = [&](std::int64_t from, std::int64_t token) {
      return Patch{from, std::clamp<std::int64_t>(width - from, 0, kSlab), token,
                   std::min(kBandUnit, end - token)};
    };
    for (std::int64_t token = begin; token < end; token += kBandUnit) {
      visit(band(first, token), token > begin,
            token + kBandUnit < end ? band(first, token + kBandUnit) : band(first + kSlab, begin));
    }
  }

  /// sums[rank][count] (+)= thinᵀ · wide, for the band's tokens.
  void add_outer_products(const Tensor& thin, const float* wide, const Patch& band, float* sums,
                          bool adds, WishList& wishes) const {
    kernels_.multiply_floats({.a = {thin.data<float>(band.token), 1, thin.cols()},
                              .b = {wide, kStep},
                              .c = sums,
                              .c_row_step = kStep,
                              .rows = thin.cols(),
                              .cols = band.count,
                              .depth = band.tokens,
                              .adds = adds,
                              .wishes = &wishes});
  }

  /// total (+)= factor * the sum of `parts`, which is several times as large.
  void add_parts(const Tensor& parts, float factor, const Tensor& total, Into into) const {
    constexpr std::int64_t kRun = 2048;
    const std::int64_t size = total.rows() * total.cols();
    const std::int64_t end = parts.rows() * parts.cols();
    machine_.for_each(divide_up(size, kRun), kRun * (end / size), [&](std::int64_t run, int) {
      float* sum = total.data<float>() + run * kRun;
      for (std::int64_t part = 0; part < end; part += size) {
        kernels_.scale_add(parts.data<float>() + part + run * kRun, factor,
                           part > 0 || into == Into::add ? sum : nullptr,
                           std::min(kRun, size - run * kRun), sum);
      }
    });
  }

  // ---- Outputs ----

  /// A slab of one member, and with a gate the same slab of the next.
  struct Slab {
    size_t member;
    std::int64_t first;
  };

  /// What the tasks add to a term.
  struct Parts {
    /// [run][outputs][rank]
    Tensor b;
    /// [slab][token][rank]
    Tensor d_middle;
  };

  /// What the tasks share.
  struct Outputs {
    const Tensor& dy;
    const RoundedGradient* gradient;
    std::vector<Parts> parts;
    /// For each member, how many slabs of its term come before it.
    std::vector<std::int64_t> first_parts;
  };

  /// A task's work on one member.
  struct MemberWork {
    size_t index;
    /// The gradient of a band's products.
    float* d;
    /// [rank][kStep]: that of the slab's rows of `b`.
    float* sums;
    /// What `Kernels::arrange` made of those rows, in `narrow`.
    const float* arranged;
    alignas(kLine) float narrow[kSlab * kNarrowColumns];
  };

  /// Fills `gradient` unless it is null, and `d_middles_`, and adds to the gradients of `b`.
  void read_outputs(const Tensor& dy, const RoundedGradient* gradient) {
    std::vector<Slab> slabs;
    // The extra one counts those of members without a term.
    std::vector<std::int64_t> term_slabs(terms.size() + 1);
    Outputs outputs{dy, gradient};
    for (size_t i = 0; i < members.size(); ++i) {
      for (std::int64_t first = 0; i % together_ == 0 && first < members[i].rows; first += kSlab)
        slabs.push_back({i, first});
      outputs.first_parts.push_back(term_slabs[members[i].term]);
      term_slabs[members[i].term] += divide_up(members[i].rows, kSlab);
    }
    const Runs runs(tokens, std::ssize(slabs));
    for (size_t i = 0; i < terms.size(); ++i) {
      outputs.parts.push_back({floats(runs.count * terms[i].b.rows(), terms[i].rank()),
                               floats(term_slabs[i] * tokens, terms[i].rank())});
    }

    const Tensor room = floats(machine_.pool.size(), 2 * (kBandFloats + most_rank_ * kStep));
    machine_.pool.run(runs.count * std::ssize(slabs), [&](std::int64_t task, int thread) {
      read_slab(outputs, slabs[task % slabs.size()], runs, task / std::ssize(slabs),
                room.data<float>(thread));
    });
    for (size_t i = 0; i < terms.size(); ++i) {
      d_middles_.push_back(floats(tokens, terms[i].rank()));
      add_parts(outputs.parts[i].d_middle, terms[i].scale, d_middles_[i], Into::replace);
      if (terms[i].b_gradient) add_parts(outputs.parts[i].b, 1, terms[i].b_gradient, Into::add);
    }
  }

  void read_slab(const Outputs& outputs, Slab slab, const Runs& runs, std::int64_t run,
                 float* room) const {
    MemberWork both[2];
    const std::span works(both, together_);
    for (size_t i = 0; i < together_; ++i) {
      works[i].index = slab.member + i;
      works[i].d = room + i * kBandFloats;
      works[i].sums = room + 2 * kBandFloats + i * most_rank_ * kStep;
    }
    const std::int64_t rows = members[slab.member].rows;
    const auto read_band = [&](const Patch& band, bool is_later, const Patch& next) {
      WishList wishes;
      for (size_t i = 0; outputs.gradient != nullptr && i < together_; ++i)
        outputs.gradient->wish(slab.member + i, band.first, band.token, band.tokens, wishes);
      wish_outputs(outputs.dy, slab.member, next, wishes);
      for (std::int64_t t = 0; t < band.tokens; ++t) {
        if (kept_y) wishes.grant(3);
        activate_backward(outputs.dy, slab.member, band, band.token + t, room + t * kStep);
      }
      for (MemberWork& work : works) {
        multiply_band(outputs, work, band, is_later, wishes);
        if (outputs.gradient != nullptr) round_band(*outputs.gradient, work, band, wishes);
      }
    };
    for_bands(runs, run, slab.first, rows, read_band);
    for (const MemberWork& work : works) {
      const Member& member = members[work.index];
      if (member.term == terms.size()) continue;
      const Term& term = terms[member.term];
      const std::int64_t row = run * term.b.rows() + member.column - term.column + slab.first;
      kernels_.transpose_floats({work.sums, kStep}, term.rank(),
                                std::min<std::int64_t>(kSlab, rows - slab.first),
                                outputs.parts[member.term].b.data<float>(row), term.rank());
    }
  }

  /// Makes this slab's share of the band's rows of `d_middle`, and adds to the sums.
  void multiply_band(const Outputs& outputs, MemberWork& work, const Patch& band, bool is_later,
                     WishList& wishes) const {
    const Member& member = members[work.index];
    if (member.term == terms.size()) return;
    const Term& term = terms[member.term];
    const Strided b{term.b.data<float>(member.column - term.column + band.first), term.rank()};
    if (!is_later) work.arranged = kernels_.arrange(b, band.count, term.rank(), work.narrow);
    const std::int64_t part = outputs.first_parts[work.index] + band.first / kSlab;
    kernels_.multiply_floats(
        {.a = {work.d, kStep},
         .b = b,
         .c = outputs.parts[member.term].d_middle.data<float>(part * tokens + band.token),
         .c_row_step = term.rank(),
         .rows = band.tokens,
         .cols = term.rank(),
         .depth = band.count,
         .arranged = work.arranged,
         .wishes = &wishes});
    add_outer_products(term.middle, work.d, band, work.sums, is_later, wishes);
  }

  void round_band(const RoundedGradient& gradient, const MemberWork& work, const Patch& band,
                  WishList& wishes) const {
    for (std::int64_t t = 0; t < band.tokens; t += kernels_.tile_tokens) {
      wishes.grant(4);
      gradient.put(work.d + t * kStep, kStep, work.index, band.first, band.token + t);
    }
  }

  void wish_outputs(const Tensor& dy, size_t first_member, const Patch& band,
                    WishList& wishes) const {
    for (std::int64_t t = 0; band.count > 0 && t < band.tokens; ++t) {
      wishes.add(dy.data<float>(band.token + t) + members[first_member].column + band.first,
                 band.count * sizeof(float));
    }
    for (size_t i = first_member; kept_y && i < first_member + together_; ++i)
      wish_kept(kept_y, members[i].place, band, wishes);
  }

  static void wish_kept(const Tensor& kept, std::int64_t place, const Patch& band,
                        WishList& wishes) {
    for (std::int64_t t = 0; band.count > 0 && t < band.tokens; ++t)
      wishes.add(kept_at(kept, band.token + t, place + band.first), band.count * sizeof(Kept));
  }

  /// Makes `d` the gradient of a token's products in the band. That of `up` is a band further on.
  void activate_backward(const Tensor& dy, size_t first_member, const Patch& band,
                         std::int64_t token, float* d) const {
    float* from = dy.data<float>(token) + members[first_member].column + band.first;
    if (!kept_y) {
      std::copy_n(from, band.count, d);
      return;
    }
    for (size_t i = 0; i < together_; ++i) {
      float* y = d + i * kBandFloats;
      restore(kept_y, token, members[first_member + i].place + band.first, band.count, y);
      if (const Tensor& bias = group[first_member + i].bias)
        kernels_.scale_add(bias.data<float>() + band.first, 1, y, band.count, y);
    }
    float* up = steps.gated ? d + kBandFloats : nullptr;
    kernels_.finish_backward({.y = {d},
                              .up = {up},
                              .activation = steps.activation,
                              .cap = steps.softcap,
                              .out = from,
                              .count = band.count},
                             d, up);
  }

  void restore(const Tensor& kept, std::int64_t token, std::int64_t place, std::int64_t count,
               float* out) const {
    kernels_.expand(kept_at(kept, token, place), round_up(count, kernels_.strip_rows), kKeptType,
                    out);
  }

  // ---- Inputs ----

  /// Adds to the gradients of `a`.
  void read_inputs() const {
    if (terms.empty()) return;
    const std::int64_t slabs = divide_up(inputs, kSlab);
    const Runs runs(tokens, slabs);
    std::vector<Tensor> parts;
    parts.reserve(terms.size());
    for (const Term& term : terms) parts.push_back(floats(runs.count * term.rank(), inputs));

    const Tensor room =
        floats(machine_.pool.size(), 2 * kBandFloats + std::ssize(terms) * most_rank_ * kStep);
    machine_.pool.run(runs.count * slabs, [&](std::int64_t task, int thread) {
      const std::int64_t run = task / slabs;
      const std::int64_t first = task % slabs * kSlab;
      float* x = room.data<float>(thread);
      float* dropped = x + kBandFloats;
      const auto sums = [&](size_t i) { return x + 2 * kBandFloats + i * most_rank_ * kStep; };
      for_bands(runs, run, first, inputs, [&](const Patch& band, bool is_later, const Patch& next) {
        WishList wishes;
        wish_kept(kept_x, 0, next, wishes);
        restore_inputs(band, x, wishes);
        for (size_t i = 0; i < terms.size(); ++i) {
          const bool drops = terms[i].dropout != 0;
          if (drops) drop(terms[i], band, x, dropped);
          add_outer_products(d_middles_[i], drops ? dropped : x, band, sums(i), is_later, wishes);
        }
      });
      for (size_t i = 0; i < terms.size(); ++i) {
        for (std::int64_t r = 0; r < terms[i].rank(); ++r) {
          std::copy_n(sums(i) + r * kStep, std::min<std::int64_t>(kSlab, inputs - first),
                      parts[i].data<float>(run * terms[i].rank() + r) + first);
        }
      }
    });
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i].a_gradient) add_parts(parts[i], 1, terms[i].a_gradient, Into::add);
    }
  }

  void restore_inputs(const Patch& band, float* x, WishList& wishes) const {
    RowNorm part{.count = band.count};
    if (norm.weight) part.weight = norm.weight.data<float>() + band.first;
    if (norm.bias) part.bias = norm.bias.data<float>() + band.first;
    for (std::int64_t token = band.token; token < band.token + band.tokens; ++token, x += kStep) {
      wishes.grant();
      restore(kept_x, token, band.first, band.count, x);
      if (norm.weight) kernels_.normalize_again(x, part, moments[token], x);
    }
  }

  static void drop(const Term& term, const Patch& band, const float* from, float* to) {
    for (std::int64_t t = 0; t < band.tokens; ++t) {
      drop_out({from + t * kStep, static_cast<size_t>(band.count)}, term.dropout, term.dropout_key,
               band.token + t, band.first, to + t * kStep);
    }
  }

  /// Those whose product is a term's share of the input's gradient.
  struct InputFactors {
    Rounding d_middle;
    Rounding a;
  };

  void make_input_factors() {
    for (size_t i = 0; i < terms.size(); ++i)
      input_factors_.push_back(
          {factors_.room_for_left(d_middles_[i]), factors_.room_for_right(terms[i].a)});
    machine_.pool.run(2 * std::ssize(terms), [&](std::int64_t task, int) {
      const InputFactors& own = input_factors_[task / 2];
      if (task % 2 == 0) {
        factors_.left(own.d_middle);
      } else {
        factors_.right(own.a);
      }
    });
  }

  /// Adds the adapters' share to a tile of the input's gradient.
  void add_input_gradient(const ResultTile& tile) const {
    static_assert(kPanelColumns <= kStep);
    const Patch whole{tile.first_col, tile.cols, tile.first_token, tile.tokens};
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i].dropout == 0) {
        multiply_input_factors(i, whole, tile.values, tile.step, Into::add);
        continue;
      }
      alignas(kLine) float share[kBandFloats];
      for (std::int64_t done = 0; done < tile.tokens; done += kBandUnit) {
        const Patch band{tile.first_col, tile.cols, tile.first_token + done,
                         std::min(kBandUnit, tile.tokens - done)};
        multiply_input_factors(i, band, share, kStep, Into::replace);
        drop(terms[i], band, share, share);
        for (std::int64_t t = 0; t < band.tokens; ++t) {
          float* out = tile.values + (done + t) * tile.step;
          kernels_.scale_add(share + t * kStep, 1, out, tile.cols, out);
        }
      }
    }
  }

  void multiply_input_factors(size_t term, const Patch& patch, float* out, std::int64_t step,
                              Into into) const {
    const auto& [d_middle, a] = input_factors_[term];
    factors_.multiply_part(d_middle, patch.token, a, patch.first,
                           {.c = out,
                            .c_row_step = step,
                            .rows = patch.tokens,
                            .cols = patch.count,
                            .adds = into == Into::add});
  }

  void normalize_backward(const Tensor& d_input, const Tensor& dx, Into into) const {
    const auto zone = machine_.zone("norms");
    const Tensor rows = floats(machine_.pool.size(), kept_x.cols());
    machine_.for_each(tokens, inputs, [&](std::int64_t token, int thread) {
      float* row = rows.data<float>(thread);
      float* out = dx.data<float>(token);
      // Its lines arrive while the sums over the row are made.
      prefetch(out, std::min<std::int64_t>(inputs, 1024) * sizeof(float));
      kernels_.expand(kept_at(kept_x, token), round_up(inputs, kBlock), kKeptType, row);
      kernels_.normalize_backward(row, row_norm(norm), d_input.data<float>(token), row);
      kernels_.scale_add(row, 1, into == Into::add ? out : nullptr, inputs, out);
    });
  }

  CpuBackend& cpu_;
  Machine& machine_;
  const Kernels& kernels_;
  Factors factors_;
  /// The members that make one value of the result.
  const size_t together_ = steps.gated ? 2 : 1;
  std::int64_t most_rank_ = 0;
  /// For each term, the gradient of dropout(x) · aᵀ.
  std::vector<Tensor> d_middles_;
  std::vector<InputFactors> input_factors_;
};

}  // namespace

void adapted_backward(CpuBackend& cpu, const AdaptedProduct& product, const Tensor& dy,
                      const Tensor& dx, Into into) {
  AdaptedBackward(cpu, product).run(dy, dx, into);
}

}  // namespace kbit::cpu
