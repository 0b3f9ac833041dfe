#include "nn/embedding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "ops/lora.h"

namespace kbit {
namespace {

/// `rows` are the embeddings of `indices`. The adapter's trainable tokens replace theirs.
Value with_token_rows(Tape& tape, const Value& rows, const Tensor& indices,
                      const ModuleAdapter& own) {
  Backend& backend = indices.backend();
  std::vector<std::int32_t> sources = backend.download<std::int32_t>(indices);
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto found = std::ranges::find(own.tokens, sources[i]);
    sources[i] = static_cast<std::int32_t>(
        found != own.tokens.end() ? sources.size() + (found - own.tokens.begin()) : i);
  }
  return ops::gather_rows(tape, ops::concat_rows(tape, std::array{rows, own.token_rows}),
                          backend.upload(sources));
}

// Touching mapped rows would in time make the whole table resident, so they are read instead.
void read_embedding_row(const EmbeddingFile& embedding, std::int32_t index, std::span<float> row) {
  constexpr std::int64_t kPiece = 4096;
  std::array<std::byte, kPiece * sizeof(float)> stored;
  const HostMatrix& table = embedding.rows;
  const size_t element = size_of(table.dtype);
  KBIT_CHECK(index >= 0 && index < table.rows);
  for (std::int64_t col = 0; col < table.cols; col += kPiece) {
    const std::int64_t count = std::min(kPiece, table.cols - col);
    const std::span piece(table.row(index) + col * element, count * element);
    if (embedding.file) {
      embedding.file->copy(piece, stored.data());
    } else {
      std::ranges::copy(piece, stored.begin());
    }
    convert(stored.data(), table.dtype, &row[col], DType::float32, count);
  }
}

void dequantize_embedding_row(const quant::QuantizedSource& table, std::int32_t index,
                              std::span<float> row) {
  KBIT_CHECK(index >= 0 && index < table.rows());
  table.dequantize({index, 1}, row.data());
  table.page_out({index, 1});
  if (std::ranges::all_of(row, [](float value) { return std::isfinite(value); })) return;
  throw error("the quantized embedding of token {} is infinite or NaN", index)
      .cure("the checkpoint is damaged, so download or convert it again");
}

}  // namespace

Embedding::Embedding(const Parameters& parameters, ModuleId id)
    : id_(id), table_(parameters.embeddings.at(id)) {
  const auto found = parameters.embedding_files.find(id);
  if (found != parameters.embedding_files.end()) file_ = &found->second;
}

Value Embedding::base_rows(Tape& tape, const Tensor& indices) const {
  if (file_ == nullptr) return ops::gather_rows(tape, {table_}, indices);
  const quant::QuantizedSource* quantized = file_->quantized.get();
  // Quantized rows are read through the mapping, which would fault if the file had been cut short.
  if (quantized != nullptr && file_->file) file_->file->require_unchanged();
  const std::int64_t cols = quantized != nullptr ? quantized->cols() : file_->rows.cols;
  Backend& backend = indices.backend();
  const bool was_in_step = backend.is_in_step();
  const auto ids = backend.on_host<std::int32_t>(indices);
  const auto rows = backend.on_host(backend.temporary(DType::float32, indices.rows(), cols));
  for (std::int64_t i = 0; i < rows.rows(); ++i) {
    if (quantized != nullptr) {
      dequantize_embedding_row(*quantized, *ids[i], std::span(rows[i], cols));
    } else {
      read_embedding_row(*file_, *ids[i], std::span(rows[i], cols));
    }
  }
  if (file_->file) file_->file->require_unchanged();
  Value result{rows.commit()};
  // The lookup has ended a decode step's CUDA graph, so the rest of the step starts another.
  if (was_in_step) backend.begin_step();
  return result;
}

Value Embedding::operator()(const Tensor& indices, const Mode& mode) const {
  if (!mode.segments.empty() && mode.adapts(id_)) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return (*this)(indices.slice(segment.first_row, segment.rows), own);
    });
  }
  Tape& tape = mode.tape;
  const ModuleAdapter* own = mode.adapter_of(id_);
  Value rows = own != nullptr && own->weight ? ops::gather_rows(tape, own->weight, indices)
                                             : base_rows(tape, indices);
  if (own != nullptr && own->token_rows) return with_token_rows(tape, rows, indices, *own);
  if (own == nullptr || !own->lora) return rows;
  const Lora& lora = *own->lora;
  const Value a = lora.a_transposed ? Value{lora.a_transposed} : ops::transpose(tape, lora.a);
  rows = ops::scale_add(tape, ops::project(tape, ops::gather_rows(tape, a, indices), lora.b),
                        lora.scale, rows);
  return lora.magnitude ? ops::apply_dora(tape, rows, lora) : rows;
}

}  // namespace kbit
