#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/activations.h"
#include "backend/cpu/kernels/attend.h"
#include "backend/cpu/kernels/encode.h"
#include "backend/cpu/kernels/float_product.h"
#include "backend/cpu/kernels/gradients.h"
#include "backend/cpu/kernels/limits.h"
#include "backend/cpu/kernels/low_rank.h"
#include "backend/cpu/kernels/optimize.h"
#include "backend/cpu/kernels/product.h"
#include "backend/cpu/kernels/rows.h"
#include "backend/cpu/kernels/short_product.h"
#include "backend/cpu/kernels/slabs.h"
#include "backend/cpu/kernels/transpose.h"

namespace kbit::cpu {

/// All kernels, over the vector layer V.
template <class V>
inline constexpr Kernels kKernels{
    .strip_rows = 2 * V::kLanes,
    .tile_tokens = V::kTileTokens,
    .streaming_tokens = CodeBlocks<V, 1>::kDirectTokens,
    .table_zero = V::kTableZero,
    .table_reach = kTableReach<V>,
    .sum_of_squares = Optimize<V>::sum_of_squares,
    .optimize = Optimize<V>::block,
    .encode_codes = Encode<V>::codes,
    .encode_bytes = Encode<V>::bytes,
    .split_planes = PlaneSplitter<V>::split,
    .encode_row = Encode<V>::row,
    .normalize = Rows<V>::normalize,
    .normalize_again = Rows<V>::normalize_again,
    .scale_add = Rows<V>::scale_add,
    .prepare = Prepare<V>::prepare,
    .multiply = multiply<V>,
    .finish = Rows<V>::finish,
    .project_down = LowRankKernels<V>::down,
    .project_up = LowRankKernels<V>::up,
    .rotate_halves = Rows<V>::rotate_halves,
    .rotate_neighbours = Rows<V>::rotate_neighbours,
    .store_kv = Attend<V>::store_kv,
    .attend = Attend<V>::attend,
    .merge = Attend<V>::merge,
    .arrange = NarrowTiles<V>::arrange,
    .multiply_floats = multiply_floats<V>,
    .shorts = short_kernels<V>(),
    .transpose_floats = transpose_floats<V>,
    .transpose_exactly = Transpose<V>::exactly,
    .transpose_slab = Transpose<V>::slab,
    .round_gradient = Slabs<V>::round_gradient,
    .multiply_slab = Slabs<V>::multiply,
    .row_squares = Transpose<V>::row_squares,
    .compress = Gradients<V>::compress,
    .expand = Gradients<V>::expand,
    .normalize_backward = Gradients<V>::normalize_backward,
    .finish_backward = Gradients<V>::finish_backward,
    .softmax_backward = Gradients<V>::softmax_backward,
    .exponentiate = Gradients<V>::exponentiate,
    .largest = Rows<V>::largest,
    .sum_exp = Rows<V>::sum_exp,
    .find_at_least = Rows<V>::find_at_least,
    .stream = Limits<V>::stream,
    .spin = Limits<V>::spin,
};

/// The kernels of Base, except those that depend on how V multiplies integers.
template <class V, const Kernels& (*Base)()>
const Kernels& with_dots_of() {
  static const Kernels kOwn = [] {
    Kernels kernels = Base();
    kernels.table_zero = V::kTableZero;
    kernels.table_reach = kTableReach<V>;
    kernels.prepare = Prepare<V>::prepare;
    kernels.multiply = multiply_integers<V, Base>;
    kernels.shorts = short_kernels<V>();
    kernels.transpose_slab = Transpose<V>::slab;
    kernels.round_gradient = Slabs<V>::round_gradient;
    kernels.multiply_slab = Slabs<V>::multiply;
    kernels.spin = Limits<V>::spin;
    return kernels;
  }();
  return kOwn;
}

}  // namespace kbit::cpu
