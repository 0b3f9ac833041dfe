// LoRA's shrink step, x · Aᵀ, before a GEMV. The GEMV's epilogue has the expand step.
#include "backend/cuda/kernels/gemv.h"
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/vec8.h"

namespace kbit::cuda {
namespace {

KBIT_DEVICE void lora_shrink(const LoraShrink& a, Block<512>& threads) {
  const int row = block_index().x;
  const int token = a.first_row + block_index().y;
  const int place = token * kMaxParts + block_index().z;
  LoraShrink::Term term{};
  for (const LoraShrink::Segment& segment : a.segments) {
    if (token >= segment.first_row && token < segment.first_row + segment.rows)
      term = segment.terms[block_index().z];
  }
  if (row == 0 && thread_index() == 0) a.shrunk.expansions[place] = {term.b, term.rank};
  if (row >= term.rank) return;

  const Rows factors{reinterpret_cast<std::byte*>(const_cast<float*>(term.a)), a.cols};
  float sum = 0;
  float squares = 0;
  for_each_vec8(threads, a.cols, [&](int col) {
    const Vec8 own = load_vec8(factors, row, col, a.cols);
    const Vec8 x = load_vec8(a.x, token, col, a.cols);
    const Vec8 weights = load_vec8(a.norm_weight, 0, col, a.cols);
    each([&](int i) {
      sum += own[i] * x[i] * (a.norm_weight ? weights[i] : 1);
      squares += x[i] * x[i];
    });
  });
  sum = threads.reduce(sum, Sum());
  if (a.norm_weight)
    sum /= sqrtf(threads.reduce(squares, Sum()) / static_cast<float>(a.cols) + a.epsilon);
  if (thread_index() == 0) a.shrunk.middle[place * a.shrunk.max_rank + row] = sum * term.scale;
}

}  // namespace

void add_lora_shrink_kernels(KernelTable& table) {
  add_kernel<lora_shrink, 512>(table);
}

}  // namespace kbit::cuda
