#include "nn/modules.h"

#include <algorithm>

#include "base/random.h"
#include "nn/shard.h"

namespace kbit {
namespace {

ops::LoraTerm term_of(const Lora& lora, ModuleId id, const Mode& mode, std::int64_t column) {
  std::uint64_t key = mode.dropout_seed.value_or(0);
  if (lora.dropout_stream != 0) key = mix_bits(key) + lora.dropout_stream;
  for (const int part : {static_cast<int>(id.role), id.layer, id.expert})
    key = mix_bits(key + static_cast<std::uint64_t>(part));
  return {lora.a,
          lora.b,
          lora.a_transposed,
          lora.b_transposed,
          lora.scale,
          mode.dropout_seed ? lora.dropout : 0,
          key,
          column};
}

/// What DoRA multiplies each output by.
Value dora_gain(Tape& tape, const Lora& lora) {
  return ops::scale_columns(tape, {lora.inverse_lengths}, lora.magnitude);
}

/// `rows` are the embeddings of `indices`. Those of the adapter's tokens give way to its own.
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

/// `logits` are the head's for `x`. Those of the adapter's tokens come from its own rows instead.
Value with_token_logits(Tape& tape, const Value& logits, const Value& x, const ModuleAdapter& own) {
  std::vector<std::int64_t> columns;
  columns.reserve(own.tokens.size());
  for (const TokenId token : own.tokens) columns.push_back(token - own.first_token);
  return ops::replace_columns(tape, logits, ops::project(tape, x, own.token_rows), columns);
}

}  // namespace

Group* Parameters::row_parallel_ranks(ModuleId module) const {
  return ranks != nullptr && ranks->size() > 1 && split_of(module.role) == Split::inputs ? ranks
                                                                                         : nullptr;
}

const ModuleAdapter* Mode::adapter_of(ModuleId module) const {
  if (adapter == nullptr) return nullptr;
  const auto found = adapter->find(module);
  return found != adapter->end() ? &found->second : nullptr;
}

Mode Mode::of(Tape& tape, std::span<const AdapterSegment> segments) {
  if (segments.size() > 1) return {.tape = tape, .segments = segments};
  return {tape, segments.empty() ? nullptr : segments[0].adapter};
}

bool Mode::adapts(ModuleId module) const {
  return adapter_of(module) != nullptr ||
         std::ranges::any_of(segments, [&](const AdapterSegment& segment) {
           return segment.adapter != nullptr && segment.adapter->contains(module);
         });
}

Embedding::Embedding(const Parameters& parameters, ModuleId id)
    : id_(id), table_(parameters.embeddings.at(id)) {
  const auto found = parameters.embedding_files.find(id);
  if (found != parameters.embedding_files.end()) file_ = &found->second;
}

// Touching mapped rows would in time make the whole table resident, so they are read instead.
Value Embedding::base_rows(Tape& tape, const Tensor& indices) const {
  if (file_ == nullptr) return ops::gather_rows(tape, {table_}, indices);
  constexpr std::int64_t kPiece = 4096;
  std::array<std::byte, kPiece * sizeof(float)> stored;
  std::array<float, kPiece> values;
  const HostMatrix& table = file_->rows;
  const size_t element = size_of(table.dtype);
  Backend& backend = indices.backend();
  const Tensor rows = backend.temporary(DType::float32, indices.rows(), table.cols);
  for (std::int64_t i = 0; i < rows.rows(); ++i) {
    std::int32_t index = 0;
    backend.read(indices.slice(i, 1), &index);
    KBIT_CHECK(index >= 0 && index < table.rows);
    for (std::int64_t col = 0; col < table.cols; col += kPiece) {
      const std::int64_t count = std::min(kPiece, table.cols - col);
      file_->file->copy({table.row(index) + col * element, count * element}, stored.data());
      convert(stored.data(), table.dtype, values.data(), DType::float32, count);
      backend.write(rows.slice(i, 1).columns(col, count), values.data());
    }
  }
  file_->file->require_unchanged();
  return {rows};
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
  return lora.magnitude ? ops::scale_columns(tape, rows, dora_gain(tape, lora)) : rows;
}

Normalization::Normalization(const DecoderSpec& spec, const Parameters& parameters, ModuleId id)
    : id_(id), weight_offset_(spec.norm.weight_offset) {
  if (parameters.norms.contains(id)) norm_ = parameters.norms.at(id);
}

Norm Normalization::unweighted() const {
  const auto all = [&](float value) {
    return norm_.weight.backend().upload(std::vector<float>(norm_.weight.cols(), value));
  };
  return {all(1), norm_.epsilon, norm_.bias ? all(0) : Tensor()};
}

Value Normalization::weight(const Mode& mode) const {
  const ModuleAdapter* own = mode.adapter_of(id_);
  if (own == nullptr || !own->weight) return {norm_.weight};
  return ops::scale_add(mode.tape, {unweighted().weight}, weight_offset_, own->weight);
}

Value Normalization::operator()(const Value& x, const Mode& mode) const {
  if (!mode.segments.empty() && is_adapted(mode)) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return (*this)(rows_of(x, segment), own);
    });
  }
  const ModuleAdapter* own = mode.adapter_of(id_);
  if (own == nullptr) return ops::normalize(mode.tape, x, norm_);
  const Value scaled =
      ops::scale_columns(mode.tape, ops::normalize(mode.tape, x, unweighted()), weight(mode));
  return norm_.bias
             ? ops::scale_add(mode.tape, scaled, 1, own->bias ? own->bias : Value{norm_.bias})
             : scaled;
}

Linear::Linear(const Parameters& parameters, std::initializer_list<Role> roles, int layer,
               int expert) {
  for (const Role role : roles) {
    const auto found = parameters.matrices.find({role, layer, expert});
    if (found == parameters.matrices.end()) continue;
    ids_.push_back(found->first);
    parts_.push_back(found->second);
    if (found->second.matrix->format().is_llm_int8())
      scale_sharers_ = parameters.row_parallel_ranks(found->first);
  }
}

Value Linear::input_for_frozen(Tape& tape, const Value& x) const {
  if (scale_sharers_ == nullptr) return x;
  return ops::with_shared_int8_scale(tape, x, parts_[0].matrix->format().outlier_threshold,
                                     *scale_sharers_);
}

bool Linear::is_adapted(const Mode& mode) const {
  return std::ranges::any_of(ids_, [&](ModuleId id) { return mode.adapts(id); });
}

Value Linear::operator()(const Value& x, const Mode& mode, const Steps& steps) const {
  Tape& tape = mode.tape;
  LinearOptions options{
      .activation = steps.activation, .gated = steps.gated, .softcap = steps.softcap};
  Backend& backend = x.data.backend();
  const bool has_norm = steps.norm != nullptr;
  const bool is_norm_adapted = has_norm && steps.norm->is_adapted(mode);
  const Norm* frozen_norm = has_norm ? &steps.norm->frozen() : nullptr;
  if (mode.observer != nullptr)
    (*mode.observer)(ids_[0], has_norm ? (*steps.norm)(x, mode).data : x.data);
  if (!tape.needs_grad(x, steps.residual) && !is_adapted(mode) && !is_norm_adapted) {
    options.norm = frozen_norm;
    options.residual = steps.residual.data;
    return {backend.linear(input_for_frozen(tape, x).data, parts_, options)};
  }
  const std::optional<PlainTerms> plain = mode.segments.empty() ? plain_terms(mode) : std::nullopt;
  const bool may_fuse = !is_norm_adapted && scale_sharers_ == nullptr;
  const bool is_packed = !tape.is_on() && may_fuse && gather_updates(mode, x.data.rows());
  if (plain && may_fuse && backend.fuses_lora(parts_, plain->rank, is_packed)) {
    options.norm = frozen_norm;
    return ops::lora_linear(tape, x, parts_, plain->all(), options, steps.residual);
  }
  if (is_packed) {
    options.norm = frozen_norm;
    options.residual = steps.residual.data;
    return {backend.multi_lora_linear(x.data, parts_, updates_, options)};
  }
  if (!mode.segments.empty()) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      Steps own_steps = steps;
      own_steps.residual = rows_of(steps.residual, segment);
      return (*this)(rows_of(x, segment), own, own_steps);
    });
  }
  const Value y =
      ops::activate(tape, products(has_norm ? (*steps.norm)(x, mode) : x, mode, plain), options);
  return steps.residual ? ops::scale_add(tape, y, 1, steps.residual) : y;
}

bool Linear::gather_updates(const Mode& mode, std::int64_t rows) const {
  updates_.clear();
  const AdapterSegment whole{mode.adapter, 0, rows};
  for (const AdapterSegment& segment :
       mode.segments.empty() ? std::span(&whole, 1) : mode.segments) {
    for (int i = 0; i < std::ssize(ids_); ++i) {
      const ModuleAdapter* own = Mode{mode.tape, segment.adapter}.adapter_of(ids_[i]);
      if (own == nullptr) continue;
      if (!own->lora || own->lora->packed.empty()) return false;
      for (int part = 0; part < own->parts && segment.rows > 0; ++part)
        updates_.push_back({&own->lora->packed[part], i + part, segment.first_row, segment.rows});
    }
  }
  return true;
}

std::optional<Linear::PlainTerms> Linear::plain_terms(const Mode& mode) const {
  PlainTerms plain;
  std::int64_t column = 0;
  for (size_t i = 0; i < ids_.size(); column += parts_[i++].matrix->rows()) {
    const ModuleAdapter* own = mode.adapter_of(ids_[i]);
    if (own == nullptr) continue;
    if (!own->is_plain_lora()) return std::nullopt;
    plain.terms.at(plain.count++) = term_of(*own->lora, ids_[i], mode, column);
    plain.rank = std::max(plain.rank, own->lora->a.data.rows());
  }
  return plain;
}

Value Linear::products(const Value& x, const Mode& mode,
                       const std::optional<PlainTerms>& plain) const {
  if (plain) {
    Value y = ops::linear(mode.tape, input_for_frozen(mode.tape, x), parts_);
    ops::add_lora(mode.tape, y, x, plain->all());
    return y;
  }

  std::vector<Value> pieces;
  for (size_t i = 0; i < ids_.size();) {
    const ModuleAdapter* own = mode.adapter_of(ids_[i]);
    pieces.push_back(own != nullptr ? adapted_product(x, mode, i, *own)
                                    : ops::linear(mode.tape, x, {&parts_[i], 1}));
    i += own != nullptr ? own->parts : 1;
  }
  return pieces.size() == 1 ? pieces[0] : ops::concat_columns(mode.tape, pieces);
}

Value Linear::adapted_product(const Value& x, const Mode& mode, size_t first,
                              const ModuleAdapter& own) const {
  Tape& tape = mode.tape;
  std::vector<Weights> bare;
  std::vector<Value> biases;
  for (const Weights& part : std::span(parts_).subspan(first, own.parts)) {
    bare.push_back({.matrix = part.matrix, .gain = part.gain});
    if (part.bias) biases.push_back({part.bias});
  }
  const auto base = [&](const Value& input) {
    return own.weight ? ops::project(tape, input, own.weight)
                      : ops::linear(tape, input_for_frozen(tape, input), bare);
  };

  Value y = base(x);
  if (own.token_rows) y = with_token_logits(tape, y, x, own);
  if (own.lora) {
    const Lora& lora = *own.lora;
    ops::LoraTerm term = term_of(lora, ids_[first], mode, 0);
    if (!lora.magnitude) {
      ops::add_lora(tape, y, x, {&term, 1});
    } else if (term.dropout == 0) {
      ops::add_lora(tape, y, x, {&term, 1});
      y = ops::scale_columns(tape, y, dora_gain(tape, lora));
    } else {
      // All that DoRA changes sees the input after dropout, the rescaling of the base included.
      const Value seen = ops::dropout(tape, x, std::exchange(term.dropout, 0), term.dropout_key);
      const Value unchanged = base(seen);
      Value changed = ops::scale_add(tape, unchanged, 1);
      ops::add_lora(tape, changed, seen, {&term, 1});
      changed = ops::scale_columns(tape, changed, dora_gain(tape, lora));
      y = ops::scale_add(tape, changed, 1, ops::scale_add(tape, unchanged, -1, y));
    }
    if (lora.bias) y = ops::scale_add(tape, y, 1, ops::scale_add(tape, lora.bias, lora.scale));
  }
  if (own.bias) return ops::scale_add(tape, y, 1, own.bias);
  return biases.empty() ? y : ops::scale_add(tape, y, 1, ops::concat_columns(tape, biases));
}

}  // namespace kbit
