#include "model/formats/gptq.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "model/formats/layouts/bit_stream.h"

namespace kbit {
namespace {

std::vector<std::int64_t> gptq_shape(std::int64_t rows, std::int64_t cols, int bits) {
  return {packed_words(cols, bits), rows};
}

void read_gptq_codes(const StoredTensor& qweight, int bits, Range rows, std::int64_t cols,
                     std::uint8_t* codes) {
  // This many codes take whole words at any width, and fill a row of the tile at 8 bits.
  constexpr std::int64_t kTileCols = 4 * WordTile::kWords;
  WordTile tile;
  for (std::int64_t col = 0; col < cols; col += kTileCols) {
    const std::int64_t width = std::min(kTileCols, cols - col);
    for (std::int64_t done = 0; done < rows.count; done += WordTile::kRows) {
      const std::int64_t height = std::min<std::int64_t>(WordTile::kRows, rows.count - done);
      tile.load_transposed(qweight, {packed_words(col, bits), packed_words(width, bits)},
                           {rows.first + done, height});
      for (std::int64_t i = 0; i < height; ++i)
        unpack_codes(tile.row(i), bits, width, codes + (done + i) * cols + col);
    }
  }
}

int gptq_v2_zero_point(const std::byte* words, int bits, std::int64_t row) {
  return code_at(words, bits, row);
}

int gptq_v1_zero_point(const std::byte* words, int bits, std::int64_t row) {
  const std::uint32_t mask = (1U << bits) - 1;
  if (32 % bits != 0) return static_cast<int>((code_at(words, bits, row) + 1) & mask);
  // GPTQModel subtracts the ones from a whole word, so a zero point of 0 borrows from the next.
  const std::uint32_t word = word_at(words, row * bits / 32) + 0xFFFFFFFFU / mask;
  return static_cast<int>(word >> row * bits % 32 & mask);
}

const QweightLayout& gptq_layout(const Config& config) {
  config.require("is_marlin_format", "false");
  if (!config.get<std::string>("pack_dtype").value_or("int32").ends_with("int32"))
    throw config.unsupported("pack_dtype", "int32");
  const std::string key = config.has("checkpoint_format") ? "checkpoint_format" : "format";
  const std::string format = ascii_lower(config.get<std::string>(key).value_or("gptq"));
  if (format != "gptq" && format != "gptq_v2") throw config.unsupported(key, "gptq or gptq_v2");
  return format == "gptq" ? kGptqV1Layout : kGptqV2Layout;
}

}  // namespace

const QweightLayout kGptqV1Layout{2, 8, gptq_shape, read_gptq_codes, gptq_v1_zero_point};
const QweightLayout kGptqV2Layout{2, 8, gptq_shape, read_gptq_codes, gptq_v2_zero_point};

std::shared_ptr<const CheckpointFormat> read_gptq_format(const Config& config) {
  const QweightLayout& layout = gptq_layout(config);
  // GPTQModel applies this adapter, from a file of its own, whenever it loads the model.
  config.require("adapter", "null");
  QweightSettings settings{.name = "gptq",
                           .type = QweightType().updated(config, layout),
                           .quantizes_head = config.flag("lm_head")};
  const Config dynamic = config.section("dynamic");
  for (const std::string& key : dynamic.keys()) {
    if (key.starts_with("-:")) {
      settings.add_override("re:" + key.substr(2), std::nullopt);
    } else {
      settings.add_override("re:" + key.substr(key.starts_with("+:") ? 2 : 0),
                            settings.type.updated(dynamic.section(key), layout));
    }
  }
  return make_qweight_format(std::move(settings), layout);
}

}  // namespace kbit
