// Divides a group of matmuls among threads, fused with the norm before and the epilogue after. The
// MoE's grouped matmul is the same, with one job for each expert. The GEMV and GEMM themselves are
// in kernels/matmul/gemm_gemv.h.
#include "backend/cpu/matmul.h"

#include <array>
#include <optional>

#include "base/error.h"

namespace kbit::cpu {
namespace {

/// Consecutive slots that are multiplied by the same group of matrices.
struct Job {
  std::span<const Weights> group;
  /// This must be the start of a tile.
  std::int64_t first_slot;
  std::int64_t tokens;

  // A task is some panels for some tokens. The panels of all outputs are numbered consecutively.
  std::int64_t task_tokens;
  std::int64_t task_panels;
  std::int64_t runs;
  std::int64_t first_task;
};

bool has_column_order(const Job& job) {
  return std::ranges::any_of(job.group, [](const Weights& weights) {
    return on_cpu(*weights.matrix).input.column_order != nullptr;
  });
}

class MatmulRunner {
 public:
  MatmulRunner(Machine& machine, const Tensor& x, const Slots& slots, const LinearOptions& options,
               const Tensor& y, const TileUpdates* updates = nullptr,
               const PreparedInput* prepared = nullptr)
      : machine_(machine),
        x_(x),
        slots_(slots),
        options_(options),
        y_(y),
        updates_(updates),
        prepared_(prepared),
        panel_rows_(machine.kernels.panel_rows) {}

  void run(std::span<Job> jobs) {
    std::int64_t tasks = 0;
    for (Job& job : jobs) {
      for (const Weights& weights : job.group) input_for(weights);
      divide(job, std::ssize(jobs));
      job.first_task = tasks;
      tasks += divide_up(job.tokens, job.task_tokens) * job.runs;
      tile_floats_ = std::max(tile_floats_, job.task_tokens * job.task_panels * panel_rows_);
    }
    const Scratch<float> tiles(x_.backend(), machine_.pool.size() * 2 * tile_floats_);
    machine_.pool.run(tasks, [&](std::int64_t task, int thread) {
      const Job& job = *(std::ranges::upper_bound(jobs, task, {}, &Job::first_task) - 1);
      perform(job, task - job.first_task, tiles.at(thread * 2 * tile_floats_));
    });
  }

 private:
  /// Members of a group nearly always want the same form of input.
  const Activations* input_for(const Weights& weights) {
    if (prepared_ != nullptr) return prepared_->get();
    const InputForm& form = on_cpu(*weights.matrix).input;
    for (std::optional<PreparedInput>& input : inputs_) {
      if (!input) input.emplace(machine_, x_, slots_, options_.norm, form);
      if (input->get()->form == form) return input->get();
    }
    fail_check("a model has at most four forms of input", __FILE__, __LINE__);
  }

  /// The matrices whose rows are columns of the result.
  std::span<const Weights> outputs_of(const Job& job) const {
    return options_.gated ? job.group.first(1) : job.group;
  }

  /// Whether the kernels read the weights once, in order: as a GEMV, or as a small-batch GEMM.
  bool is_memory_bound(const Job& job) const {
    const bool is_integer = has_integers(on_cpu(*job.group[0].matrix).packed.layout);
    return job.tokens <= (is_integer ? kSmallBatch : machine_.kernels.gemv_tokens);
  }

  /// Sets the size of the tasks of one of `jobs` jobs.
  void divide(Job& job, std::int64_t jobs) const {
    const Kernels& kernels = machine_.kernels;
    const std::int64_t threads = divide_up(machine_.pool.size(), divide_up(jobs, 2));
    std::int64_t panels = 0;
    for (const Weights& weights : outputs_of(job))
      panels += divide_up(weights.matrix->rows(), panel_rows_);

    if (is_memory_bound(job)) {
      // Long runs keep the prefetchers going. More than one run per thread balances the load.
      constexpr std::int64_t kRunWeights = 1 << 21;
      const std::int64_t runs = divide_up(panels * panel_rows_ * x_.cols(), kRunWeights * threads);
      job.task_tokens = job.tokens;
      // The results of a run should stay in the L2 cache.
      constexpr std::int64_t kRunResults = 1 << 15;
      job.task_panels =
          std::min(divide_up(panels, runs * threads), kRunResults / (job.tokens * panel_rows_));
    } else {
      constexpr std::int64_t kMaxRows = 128;
      job.task_tokens = task_tokens(job.tokens, kernels);
      const std::int64_t groups = divide_up(job.tokens, job.task_tokens);
      job.task_panels =
          std::clamp<std::int64_t>(panels * groups / (6 * threads), 1, kMaxRows / panel_rows_);
      // Tiles may span two panels.
      if (job.task_panels > 2) job.task_panels -= job.task_panels % 2;
    }
    job.runs = divide_up(panels, job.task_panels);
  }

  void perform(const Job& job, std::int64_t task, float* tile) {
    const std::int64_t done = task / job.runs * job.task_tokens;
    std::int64_t begin = task % job.runs * job.task_panels;
    std::int64_t column = 0;
    for (const Weights& weights : outputs_of(job)) {
      const std::int64_t own = divide_up(weights.matrix->rows(), panel_rows_);
      const std::int64_t first = std::max<std::int64_t>(begin, 0);
      const std::int64_t count = std::min(begin + job.task_panels, own) - first;
      if (count > 0) {
        compute(job, weights, options_.gated ? &job.group[1] : nullptr,
                {.first_panel = first,
                 .panels = static_cast<int>(count),
                 .first_token = job.first_slot + done,
                 .tokens = static_cast<int>(std::min(job.task_tokens, job.tokens - done)),
                 .out = tile},
                column);
      }
      begin -= own;
      column += weights.matrix->rows();
    }
  }

  /// `part.matrix` and `part.input` are filled in here. `column` is where `weights` starts in `y`.
  void compute(const Job& job, const Weights& weights, const Weights* up, const MatmulArgs& part,
               std::int64_t column) {
    const Kernels& kernels = machine_.kernels;
    const std::int64_t first = part.first_panel * panel_rows_;
    const std::int64_t stride = part.panels * panel_rows_;
    const std::int64_t count = std::min(stride, weights.matrix->rows() - first);
    PrefetchQueue prefetches;
    if (!is_memory_bound(job)) prefetch_rows(part, column + first, count, prefetches);
    const auto multiply = [&](const Weights& factor, float* out) {
      MatmulArgs args = part;
      args.matrix = &on_cpu(*factor.matrix).packed;
      args.input = input_for(factor);
      args.out = out;
      args.prefetches = up == nullptr || &factor == up ? &prefetches : nullptr;
      const bool pairs = args.input->form.kind == InputForm::Kind::pairs;
      const auto member = static_cast<int>(&factor - job.group.data());
      if (updates_ != nullptr) updates_->prefetch(member, args);
      (pairs ? kernels.matmul_bf16 : kernels.matmul)(args);
      if (updates_ != nullptr) updates_->apply(member, args);
      return Projected{out, at(factor.gain, 0, first), at(factor.bias, 0, first)};
    };

    Epilogue epilogue{.y = multiply(weights, part.out),
                      .up = up != nullptr ? multiply(*up, part.out + tile_floats_) : Projected(),
                      .activation = options_.activation,
                      .softcap = options_.softcap,
                      .count = count,
                      .bypasses_caches = outgrows_caches(y_)};
    for (std::int64_t t = 0; t < part.tokens; ++t) {
      const std::int64_t row = slots_.result_row(part.first_token + t);
      epilogue.residual = at(options_.residual, row, column + first);
      epilogue.out = at(y_, row, column + first);
      kernels.apply_epilogue(epilogue);
      epilogue.y.values += stride;
      if (up != nullptr) epilogue.up.values += stride;
    }
  }

  /// Queues prefetches for what the epilogue touches: `count` values from `column` on, in each
  /// token's row.
  void prefetch_rows(const MatmulArgs& part, std::int64_t column, std::int64_t count,
                     PrefetchQueue& prefetches) const {
    const bool is_cached = !outgrows_caches(y_);
    for (std::int64_t t = 0; t < part.tokens; ++t) {
      const std::int64_t row = slots_.result_row(part.first_token + t);
      if (is_cached) prefetches.add(at(y_, row, column), count * sizeof(float));
      if (options_.residual)
        prefetches.add(at(options_.residual, row, column), count * sizeof(float));
    }
  }

  static float* at(const Tensor& tensor, std::int64_t row, std::int64_t col) {
    return tensor ? tensor.data<float>(row) + col : nullptr;
  }

  Machine& machine_;
  const Tensor& x_;
  const Slots slots_;
  const LinearOptions& options_;
  const Tensor& y_;
  const TileUpdates* updates_;
  const PreparedInput* prepared_;
  const std::int64_t panel_rows_;
  std::int64_t tile_floats_ = 0;
  std::array<std::optional<PreparedInput>, 4> inputs_;
};

}  // namespace

Tensor matmul_group(Machine& machine, const Tensor& x, std::span<const Weights> group,
                    const LinearOptions& options, const TileUpdates* updates,
                    const PreparedInput* prepared) {
  const auto zone = machine.zone(group[0].matrix->format().may_quantize ? "head" : "matmul");
  Tensor y = x.backend().temporary(DType::float32, x.rows(), linear_width(x, group, options));
  if (x.rows() == 0) return y;
  Job job{.group = group, .first_slot = 0, .tokens = x.rows()};
  MatmulRunner(machine, x, Slots::in_order(x.rows(), machine.kernels), options, y, updates,
               prepared)
      .run({&job, 1});
  return y;
}

Tensor CpuBackend::linear(const Tensor& x, std::span<const Weights> group,
                          const LinearOptions& options) {
  return matmul_group(machine_, x, group, options);
}

Tensor CpuBackend::grouped_linear(const Tensor& x, const Tensor& choices,
                                  std::span<const std::vector<Weights>> groups,
                                  const LinearOptions& options) {
  const auto zone = machine_.zone("moe matmul");
  KBIT_CHECK(!options.residual);
  const std::span chosen(choices.data<std::int32_t>(), choices.rows() * choices.cols());
  Tensor y = temporary(DType::float32, std::ssize(chosen), linear_width(x, groups[0], options));
  if (chosen.empty()) return y;

  // Rows are sorted by their expert, and each expert starts a new tile.
  const Scratch<std::int64_t> counters(*this, std::ssize(groups));
  const std::span next(counters.at(), groups.size());
  std::ranges::fill(next, 0);
  for (const std::int32_t choice : chosen) ++next[choice];
  const auto width = static_cast<int>(
      std::min<std::int64_t>(std::ranges::max(next), machine_.kernels.tile_tokens));
  const Scratch<Job> jobs(*this, std::ssize(groups));
  size_t job_count = 0;
  std::int64_t slots = 0;
  for (size_t i = 0; i < groups.size(); ++i) {
    const std::int64_t tokens = std::exchange(next[i], slots);
    if (tokens > 0) jobs[job_count++] = {.group = groups[i], .first_slot = slots, .tokens = tokens};
    slots += round_up(tokens, width);
  }
  // The size does not depend on the routing, so that a decode step finds its memory in the pool.
  const Scratch<std::int32_t> rows(*this,
                                   y.rows() + std::ssize(groups) * machine_.kernels.tile_tokens);
  std::fill_n(rows.at(), slots, -1);
  for (std::int32_t row = 0; row < y.rows(); ++row) rows[next[chosen[row]]++] = row;

  const auto run_jobs = [&](std::span<Job> some, std::int64_t first, std::int64_t count) {
    MatmulRunner(machine_, x, {count, width, rows.at(first), y.rows() / x.rows()}, options, y)
        .run(some);
  };
  const std::span all(jobs.at(), job_count);
  if (std::ranges::none_of(all, has_column_order)) {
    run_jobs(all, 0, slots);
    return y;
  }
  // Each expert permutes its columns in its own way, so it prepares its own rows of the input.
  for (Job& job : all)
    run_jobs({&job, 1}, std::exchange(job.first_slot, 0), round_up(job.tokens, width));
  return y;
}

}  // namespace kbit::cpu
