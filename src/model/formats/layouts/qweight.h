// What GPTQ, AWQ and AutoRound checkpoints share. A module with N outputs and K inputs, in groups
// of G, is stored transposed:
//
//   qweight  int32                           the codes q, packed as the format says
//   qzeros   int32 [⌈K/G⌉, ⌈N·bits/32⌉]      the zero points z, packed likewise
//   scales   float [⌈K/G⌉, N]
//   g_idx    int32 [K], optional             each column's group g, which is otherwise k / G
//
//   w[n, k] = scales[g, n] · (q[n, k] - z[g, n])
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "model/formats/checkpoint_format.h"
#include "model/formats/module_patterns.h"

namespace kbit {

/// How a format packs `qweight` and `qzeros`.
struct QweightLayout {
  int min_bits;
  int max_bits;
  std::vector<std::int64_t> (*shape)(std::int64_t rows, std::int64_t cols, int bits);
  /// Writes the codes of some outputs, row after row.
  void (*read_codes)(const StoredTensor& qweight, int bits, Range rows, std::int64_t cols,
                     std::uint8_t* codes);
  /// An output's zero point, from one group's row of `qzeros`.
  int (*zero_point)(const std::byte* words, int bits, std::int64_t row);
};

/// A part of a matrix of 32-bit words, transposed. It fits in the L1 cache.
struct WordTile {
  static constexpr int kRows = 16;
  static constexpr int kWords = 256;

  /// Row i becomes column `cols.first + i` of the tensor's `rows`.
  void load_transposed(const StoredTensor& tensor, Range rows, Range cols);
  const std::byte* row(std::int64_t index) const {
    return reinterpret_cast<const std::byte*>(words[index]);
  }

  /// The padding spreads a column over the sets of the cache.
  std::uint32_t words[kRows][kWords + 16];
};

/// What a config says of a module.
struct QweightType {
  int bits = 4;
  /// -1 is the whole row.
  int group_size = 128;
  bool is_symmetric = true;

  /// This type, with what the keys `bits`, `group_size` and `sym` change.
  QweightType updated(const Config& config, const QweightLayout& layout) const;
};

struct QweightSettings {
  /// The format's name.
  std::string name;
  QweightType type;
  bool quantizes_head = false;
  bool has_folded_scales = false;
  /// The modules of another type. The values of the patterns are places in `other_types`.
  ModulePatterns others;
  std::vector<std::optional<QweightType>> other_types;

  /// Without a type, the modules that `pattern` matches are left unquantized.
  void add_override(const std::string& pattern, const std::optional<QweightType>& other);
};

/// `layout` must outlive the format and its matrices.
std::shared_ptr<const CheckpointFormat> make_qweight_format(QweightSettings settings,
                                                            const QweightLayout& layout);

}  // namespace kbit
