#include "model/formats/awq.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "model/formats/layouts/bit_stream.h"

namespace kbit {
namespace {

int awq_nibble(std::int64_t row) {
  return static_cast<int>(row % 8 / 2 + 4 * (row % 2));
}

std::vector<std::int64_t> awq_shape(std::int64_t rows, std::int64_t cols, int bits) {
  return {cols, packed_words(rows, bits)};
}

/// Takes a word for each of `count` inputs, and writes the codes of those of the words' eight
/// outputs that are among `rows`. `codes` is where the first of `rows` goes.
void spread_awq_words(const std::byte* words, std::int64_t count, std::int64_t first_output,
                      Range rows, std::uint8_t* __restrict codes, std::int64_t cols) {
  // Separating the bytes first lets all that follows work on vectors of bytes.
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(words);
  std::uint8_t planes[4][WordTile::kWords];
  for (std::int64_t i = 0; i < count; ++i) {
    for (int byte = 0; byte < 4; ++byte) planes[byte][i] = bytes[4 * i + byte];
  }
  const std::int64_t end = std::min(first_output + 8, rows.end());
  for (std::int64_t row = std::max(first_output, rows.first); row < end; ++row) {
    const std::uint8_t* plane = planes[awq_nibble(row) / 2];
    std::uint8_t* out = codes + (row - rows.first) * cols;
    if (awq_nibble(row) % 2 == 0) {
      for (std::int64_t i = 0; i < count; ++i) out[i] = plane[i] & 15;
    } else {
      for (std::int64_t i = 0; i < count; ++i) out[i] = plane[i] >> 4;
    }
  }
}

void read_awq_codes(const StoredTensor& qweight, int /*bits*/, Range rows, std::int64_t cols,
                    std::uint8_t* codes) {
  const std::int64_t end = divide_up(rows.end(), 8);
  WordTile tile;
  for (std::int64_t col = 0; col < cols; col += WordTile::kWords) {
    const std::int64_t width = std::min<std::int64_t>(WordTile::kWords, cols - col);
    for (std::int64_t word = rows.first / 8; word < end; word += WordTile::kRows) {
      const std::int64_t height = std::min<std::int64_t>(WordTile::kRows, end - word);
      tile.load_transposed(qweight, {col, width}, {word, height});
      for (std::int64_t i = 0; i < height; ++i)
        spread_awq_words(tile.row(i), width, 8 * (word + i), rows, codes + col, cols);
    }
  }
}

int awq_zero_point(const std::byte* words, int /*bits*/, std::int64_t row) {
  return static_cast<int>(word_at(words, row / 8) >> 4 * awq_nibble(row) & 15);
}

}  // namespace

const QweightLayout kAwqLayout{4, 4, awq_shape, read_awq_codes, awq_zero_point};

std::shared_ptr<const CheckpointFormat> read_awq_format(const Config& config) {
  // GPTQModel and transformers 5 have other names for AutoAWQ's `version`.
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    if (ascii_lower(config.get<std::string>(key).value_or("gemm")) != "gemm")
      throw config.unsupported(key, "gemm");
  }
  if (config.get<std::string>("backend") == "llm-awq")
    throw config.unsupported("backend", "autoawq");
  const Config sizes =
      config.has("w_bit") ? config.with_aliases({{"bits", "w_bit"}, {"group_size", "q_group_size"}})
                          : config;
  const QweightType defaults{.is_symmetric = !config.get<bool>("zero_point").value_or(true)};
  QweightSettings settings{
      .name = "awq", .type = defaults.updated(sizes, kAwqLayout), .has_folded_scales = true};
  for (const std::string& name : config.list<std::string>("modules_to_not_convert"))
    settings.add_override(name, std::nullopt);
  return make_qweight_format(std::move(settings), kAwqLayout);
}

}  // namespace kbit
