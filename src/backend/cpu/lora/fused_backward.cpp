// The backward pass of fused.h. With d the gradient before the activation, and x the normalized
// input:
//
//   d_middle = scale · d · B          dB += dᵀ · middle          dA += d_middleᵀ · dropout(x)
//   dx = d · W + dropout(d_middle · A)
//
// A task takes one K-block of the outputs or of the inputs for a run of tokens, so that its part of
// A or B and of their gradients stays in the CPU's cache. Tasks depend on the shapes alone and are
// summed in order, so no bit depends on the number of threads.
#include <optional>

#include "backend/cpu/gemm_operands.h"
#include "backend/cpu/lora/fused.h"
#include "backend/cpu/matmul_backward.h"

namespace kbit::cpu {
namespace {

class FusedLoraBackward : FusedLora {
 public:
  FusedLoraBackward(CpuBackend& cpu, const FusedLora& saved_state)
      : FusedLora(saved_state),
        cpu_(cpu),
        machine_(cpu.machine()),
        kernels_(machine_.kernels),
        operands_(kernels_, true) {
    for (const Term& term : terms) max_rank_ = std::max(max_rank_, term.rank());
  }

  void run(const Tensor& dy, const Tensor& dx, Into into) {
    std::optional<QuantizedGradient> gradient;
    if (dx) gradient.emplace(cpu_, group, tokens);
    {
      const auto zone = machine_.zone("gradients and adapters");
      read_outputs(dy, gradient ? &*gradient : nullptr);
      read_inputs();
    }
    if (!gradient) return;
    make_input_operands();
    const Tensor d_input = norm.weight ? floats(tokens, inputs) : dx;
    matmul_transposed(machine_, *gradient, group, d_input, norm.weight ? Into::replace : into,
                      [this](const ResultTile& tile) { add_input_gradient(tile); });
    if (norm.weight) normalize_backward(d_input, dx, into);
  }

 private:
  /// The row stride of a thread's scratch memory.
  static constexpr std::int64_t kStep = padded_stride(kKBlock);
  static constexpr std::int64_t kBandFloats = kBandUnit * kStep;

  /// A rectangle of columns by tokens.
  struct Patch {
    std::int64_t first;
    std::int64_t count;
    std::int64_t token;
    std::int64_t tokens;
  };

  /// Cuts the tokens into runs, but only as many as it takes to occupy the threads, since each run
  /// has its own partial sums.
  struct Runs {
    Runs(std::int64_t tokens, std::int64_t k_blocks)
        : length(round_up(divide_up(tokens, divide_up(kTasks, k_blocks)), kBandUnit)),
          count(divide_up(tokens, length)) {}

    static constexpr std::int64_t kTasks = 32;
    std::int64_t length;
    std::int64_t count;
  };

  Tensor floats(std::int64_t rows, std::int64_t cols) const {
    return cpu_.temporary(DType::float32, rows, cols);
  }

  /// Calls `visit(band, is_later, next)` for the bands of one run, in one K-block of a row of
  /// `width` values. After the last, `next` is the first band of the next K-block, which may have
  /// no values.
  template <class Visitor>
  void for_bands(const Runs& runs, std::int64_t run, std::int64_t first, std::int64_t width,
                 const Visitor& visit) const {
    const std::int64_t begin = run * runs.length;
    const std::int64_t end = std::min(tokens, begin + runs.length);
    const auto band = [&](std::int64_t from, std::int64_t token) {
      return Patch{from, std::clamp<std::int64_t>(width - from, 0, kKBlock), token,
                   std::min(kBandUnit, end - token)};
    };
    for (std::int64_t token = begin; token < end; token += kBandUnit) {
      visit(
          band(first, token), token > begin,
          token + kBandUnit < end ? band(first, token + kBandUnit) : band(first + kKBlock, begin));
    }
  }

  /// sums[rank][count] (+)= thinᵀ · wide, for the band's tokens.
  void add_outer_products(const Tensor& thin, const float* wide, const Patch& band, float* sums,
                          bool adds, PrefetchQueue& prefetches) const {
    kernels_.float_gemm({.a = {thin.data<float>(band.token), 1, thin.cols()},
                         .b = {wide, kStep},
                         .c = sums,
                         .c_row_step = kStep,
                         .rows = thin.cols(),
                         .cols = band.count,
                         .depth = band.tokens,
                         .adds = adds,
                         .prefetches = &prefetches});
  }

  /// total (+)= factor * the sum of the partial sums in `parts`, each of which has the size of
  /// `total`.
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

  /// A K-block of one member, and with a gate the same K-block of the next.
  struct KBlock {
    size_t member;
    std::int64_t first;
  };

  /// A term's partial gradients, one for each task.
  struct Parts {
    /// [run][outputs][rank]
    Tensor b;
    /// [K-block][token][rank]
    Tensor d_middle;
  };

  /// What the tasks share.
  struct Outputs {
    const Tensor& dy;
    const QuantizedGradient* gradient;
    std::vector<Parts> parts;
    /// For each member, how many K-blocks of its term come before it.
    std::vector<std::int64_t> first_parts;
  };

  /// A task's work on one member.
  struct MemberWork {
    size_t index;
    /// The gradient of a band's matmul results.
    float* d;
    /// [rank][kStep]: the gradient of the K-block's rows of `b`.
    float* sums;
    /// What `Kernels::arrange` made of the K-block's rows of `b`, in `narrow`.
    const float* arranged;
    alignas(kLine) float narrow[kKBlock * kNarrowColumns];
  };

  /// Fills `gradient` unless it is null, and `d_middles_`, and adds to the gradients of `b`.
  void read_outputs(const Tensor& dy, const QuantizedGradient* gradient) {
    std::vector<KBlock> k_blocks;
    // The extra entry counts the K-blocks of members without a term.
    std::vector<std::int64_t> term_k_blocks(terms.size() + 1);
    Outputs outputs{dy, gradient};
    for (size_t i = 0; i < members.size(); ++i) {
      for (std::int64_t first = 0; i % together_ == 0 && first < members[i].rows; first += kKBlock)
        k_blocks.push_back({i, first});
      outputs.first_parts.push_back(term_k_blocks[members[i].term]);
      term_k_blocks[members[i].term] += divide_up(members[i].rows, kKBlock);
    }
    const Runs runs(tokens, std::ssize(k_blocks));
    for (size_t i = 0; i < terms.size(); ++i) {
      outputs.parts.push_back({floats(runs.count * terms[i].b.rows(), terms[i].rank()),
                               floats(term_k_blocks[i] * tokens, terms[i].rank())});
    }

    const Tensor room = floats(machine_.pool.size(), 2 * (kBandFloats + max_rank_ * kStep));
    machine_.pool.run(runs.count * std::ssize(k_blocks), [&](std::int64_t task, int thread) {
      read_k_block(outputs, k_blocks[task % k_blocks.size()], runs, task / std::ssize(k_blocks),
                   room.data<float>(thread));
    });
    for (size_t i = 0; i < terms.size(); ++i) {
      d_middles_.push_back(floats(tokens, terms[i].rank()));
      add_parts(outputs.parts[i].d_middle, terms[i].scale, d_middles_[i], Into::replace);
      if (terms[i].b_gradient) add_parts(outputs.parts[i].b, 1, terms[i].b_gradient, Into::add);
    }
  }

  void read_k_block(const Outputs& outputs, KBlock k_block, const Runs& runs, std::int64_t run,
                    float* room) const {
    MemberWork both[2];
    const std::span works(both, together_);
    for (size_t i = 0; i < together_; ++i) {
      works[i].index = k_block.member + i;
      works[i].d = room + i * kBandFloats;
      works[i].sums = room + 2 * kBandFloats + i * max_rank_ * kStep;
    }
    const std::int64_t rows = members[k_block.member].rows;
    const auto read_band = [&](const Patch& band, bool is_later, const Patch& next) {
      PrefetchQueue prefetches;
      for (size_t i = 0; outputs.gradient != nullptr && i < together_; ++i)
        outputs.gradient->prefetch_into(k_block.member + i, band.first, band.token, band.tokens,
                                        prefetches);
      prefetch_outputs(outputs.dy, k_block.member, next, prefetches);
      for (std::int64_t t = 0; t < band.tokens; ++t) {
        if (saved_y) prefetches.issue(3);
        activate_backward(outputs.dy, k_block.member, band, band.token + t, room + t * kStep);
      }
      for (MemberWork& work : works) {
        multiply_band(outputs, work, band, is_later, prefetches);
        if (outputs.gradient != nullptr) quantize_band(*outputs.gradient, work, band, prefetches);
      }
    };
    for_bands(runs, run, k_block.first, rows, read_band);
    for (const MemberWork& work : works) {
      const Member& member = members[work.index];
      if (member.term == terms.size()) continue;
      const Term& term = terms[member.term];
      const std::int64_t row = run * term.b.rows() + member.column - term.column + k_block.first;
      kernels_.transpose_floats({work.sums, kStep}, term.rank(),
                                std::min<std::int64_t>(kKBlock, rows - k_block.first),
                                outputs.parts[member.term].b.data<float>(row), term.rank());
    }
  }

  /// Computes this K-block's partial sum of the band's rows of `d_middle`, and adds to `work.sums`.
  void multiply_band(const Outputs& outputs, MemberWork& work, const Patch& band, bool is_later,
                     PrefetchQueue& prefetches) const {
    const Member& member = members[work.index];
    if (member.term == terms.size()) return;
    const Term& term = terms[member.term];
    const Strided b{term.b.data<float>(member.column - term.column + band.first), term.rank()};
    if (!is_later) work.arranged = kernels_.arrange(b, band.count, term.rank(), work.narrow);
    const std::int64_t part = outputs.first_parts[work.index] + band.first / kKBlock;
    kernels_.float_gemm(
        {.a = {work.d, kStep},
         .b = b,
         .c = outputs.parts[member.term].d_middle.data<float>(part * tokens + band.token),
         .c_row_step = term.rank(),
         .rows = band.tokens,
         .cols = term.rank(),
         .depth = band.count,
         .arranged = work.arranged,
         .prefetches = &prefetches});
    add_outer_products(term.middle, work.d, band, work.sums, is_later, prefetches);
  }

  void quantize_band(const QuantizedGradient& gradient, const MemberWork& work, const Patch& band,
                     PrefetchQueue& prefetches) const {
    for (std::int64_t t = 0; t < band.tokens; t += kernels_.tile_tokens) {
      prefetches.issue(4);
      gradient.put(work.d + t * kStep, kStep, work.index, band.first, band.token + t);
    }
  }

  void prefetch_outputs(const Tensor& dy, size_t first_member, const Patch& band,
                        PrefetchQueue& prefetches) const {
    for (std::int64_t t = 0; band.count > 0 && t < band.tokens; ++t) {
      prefetches.add(dy.data<float>(band.token + t) + members[first_member].column + band.first,
                     band.count * sizeof(float));
    }
    for (size_t i = first_member; saved_y && i < first_member + together_; ++i)
      prefetch_saved(saved_y, members[i].place, band, prefetches);
  }

  static void prefetch_saved(const Tensor& saved, std::int64_t place, const Patch& band,
                             PrefetchQueue& prefetches) {
    for (std::int64_t t = 0; band.count > 0 && t < band.tokens; ++t)
      prefetches.add(saved_at(saved, band.token + t, place + band.first),
                     band.count * sizeof(Saved));
  }

  /// Sets `d` to the gradient of a token's matmul results in the band. That of `up` goes one band
  /// further on.
  void activate_backward(const Tensor& dy, size_t first_member, const Patch& band,
                         std::int64_t token, float* d) const {
    float* from = dy.data<float>(token) + members[first_member].column + band.first;
    if (!saved_y) {
      std::copy_n(from, band.count, d);
      return;
    }
    for (size_t i = 0; i < together_; ++i) {
      float* y = d + i * kBandFloats;
      restore(saved_y, token, members[first_member + i].place + band.first, band.count, y);
      if (const Tensor& bias = group[first_member + i].bias)
        kernels_.scale_add(bias.data<float>() + band.first, 1, y, band.count, y);
    }
    float* up = epilogue.gated ? d + kBandFloats : nullptr;
    kernels_.epilogue_backward({.y = {d},
                                .up = {up},
                                .activation = epilogue.activation,
                                .softcap = epilogue.softcap,
                                .out = from,
                                .count = band.count},
                               d, up);
  }

  void restore(const Tensor& saved, std::int64_t token, std::int64_t place, std::int64_t count,
               float* out) const {
    kernels_.expand(saved_at(saved, token, place), round_up(count, kernels_.panel_rows), kSavedType,
                    out);
  }

  // ---- Inputs ----

  /// Adds to the gradients of `a`.
  void read_inputs() const {
    if (terms.empty()) return;
    const std::int64_t k_blocks = divide_up(inputs, kKBlock);
    const Runs runs(tokens, k_blocks);
    std::vector<Tensor> parts;
    parts.reserve(terms.size());
    for (const Term& term : terms) parts.push_back(floats(runs.count * term.rank(), inputs));

    const Tensor room =
        floats(machine_.pool.size(), 2 * kBandFloats + std::ssize(terms) * max_rank_ * kStep);
    machine_.pool.run(runs.count * k_blocks, [&](std::int64_t task, int thread) {
      const std::int64_t run = task / k_blocks;
      const std::int64_t first = task % k_blocks * kKBlock;
      float* x = room.data<float>(thread);
      float* dropped = x + kBandFloats;
      const auto sums = [&](size_t i) { return x + 2 * kBandFloats + i * max_rank_ * kStep; };
      for_bands(runs, run, first, inputs, [&](const Patch& band, bool is_later, const Patch& next) {
        PrefetchQueue prefetches;
        prefetch_saved(saved_x, 0, next, prefetches);
        restore_inputs(band, x, prefetches);
        for (size_t i = 0; i < terms.size(); ++i) {
          const bool drops = terms[i].dropout != 0;
          if (drops) drop(terms[i], band, x, dropped);
          add_outer_products(d_middles_[i], drops ? dropped : x, band, sums(i), is_later,
                             prefetches);
        }
      });
      for (size_t i = 0; i < terms.size(); ++i) {
        for (std::int64_t r = 0; r < terms[i].rank(); ++r) {
          std::copy_n(sums(i) + r * kStep, std::min<std::int64_t>(kKBlock, inputs - first),
                      parts[i].data<float>(run * terms[i].rank() + r) + first);
        }
      }
    });
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i].a_gradient) add_parts(parts[i], 1, terms[i].a_gradient, Into::add);
    }
  }

  void restore_inputs(const Patch& band, float* x, PrefetchQueue& prefetches) const {
    RowNorm part{.count = band.count};
    if (norm.weight) part.weight = norm.weight.data<float>() + band.first;
    if (norm.bias) part.bias = norm.bias.data<float>() + band.first;
    for (std::int64_t token = band.token; token < band.token + band.tokens; ++token, x += kStep) {
      prefetches.issue();
      restore(saved_x, token, band.first, band.count, x);
      if (norm.weight) kernels_.normalize_again(x, part, norm_stats[token], x);
    }
  }

  static void drop(const Term& term, const Patch& band, const float* from, float* to) {
    for (std::int64_t t = 0; t < band.tokens; ++t) {
      drop_out({from + t * kStep, static_cast<size_t>(band.count)}, term.dropout, term.dropout_key,
               band.token + t, band.first, to + t * kStep);
    }
  }

  /// The operands of d_middle · A, a term's contribution to dx.
  struct InputOperands {
    Int16Operand d_middle;
    Int16Operand a;
  };

  void make_input_operands() {
    for (size_t i = 0; i < terms.size(); ++i)
      input_operands_.push_back(
          {operands_.room_for_left(d_middles_[i]), operands_.room_for_right(terms[i].a)});
    machine_.pool.run(2 * std::ssize(terms), [&](std::int64_t task, int) {
      const InputOperands& own = input_operands_[task / 2];
      if (task % 2 == 0) {
        operands_.left(own.d_middle);
      } else {
        operands_.right(own.a);
      }
    });
  }

  /// Adds the adapters' contributions to a tile of dx.
  void add_input_gradient(const ResultTile& tile) const {
    static_assert(kSliceColumns <= kStep);
    const Patch whole{tile.first_col, tile.cols, tile.first_token, tile.tokens};
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i].dropout == 0) {
        multiply_input_operands(i, whole, tile.values, tile.step, Into::add);
        continue;
      }
      alignas(kLine) float update[kBandFloats];
      for (std::int64_t done = 0; done < tile.tokens; done += kBandUnit) {
        const Patch band{tile.first_col, tile.cols, tile.first_token + done,
                         std::min(kBandUnit, tile.tokens - done)};
        multiply_input_operands(i, band, update, kStep, Into::replace);
        drop(terms[i], band, update, update);
        for (std::int64_t t = 0; t < band.tokens; ++t) {
          float* out = tile.values + (done + t) * tile.step;
          kernels_.scale_add(update + t * kStep, 1, out, tile.cols, out);
        }
      }
    }
  }

  void multiply_input_operands(size_t term, const Patch& patch, float* out, std::int64_t step,
                               Into into) const {
    const auto& [d_middle, a] = input_operands_[term];
    operands_.multiply_part(d_middle, patch.token, a, patch.first,
                            {.c = out,
                             .c_row_step = step,
                             .rows = patch.tokens,
                             .cols = patch.count,
                             .adds = into == Into::add});
  }

  void normalize_backward(const Tensor& d_input, const Tensor& dx, Into into) const {
    const auto zone = machine_.zone("norms");
    const Tensor rows = floats(machine_.pool.size(), saved_x.cols());
    machine_.for_each(tokens, inputs, [&](std::int64_t token, int thread) {
      float* row = rows.data<float>(thread);
      float* out = dx.data<float>(token);
      // The prefetched lines arrive while the sums over the row are computed.
      prefetch(out, std::min<std::int64_t>(inputs, 1024) * sizeof(float));
      kernels_.expand(saved_at(saved_x, token), round_up(inputs, kBlock), kSavedType, row);
      kernels_.normalize_backward(row, row_norm(norm), d_input.data<float>(token), row);
      kernels_.scale_add(row, 1, into == Into::add ? out : nullptr, inputs, out);
    });
  }

  CpuBackend& cpu_;
  Machine& machine_;
  const Kernels& kernels_;
  GemmOperands operands_;
  /// How many members make one value of the result: gate and up, or just one.
  const size_t together_ = epilogue.gated ? 2 : 1;
  std::int64_t max_rank_ = 0;
  /// For each term, the gradient of dropout(x) · aᵀ.
  std::vector<Tensor> d_middles_;
  std::vector<InputOperands> input_operands_;
};

}  // namespace

void fused_lora_backward(CpuBackend& cpu, const FusedLora& saved_state, const Tensor& dy,
                         const Tensor& dx, Into into) {
  FusedLoraBackward(cpu, saved_state).run(dy, dx, into);
}

}  // namespace kbit::cpu
