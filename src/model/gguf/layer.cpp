#include "model/gguf/layer.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/error.h"

namespace kbit {

void GgufKeys::add(std::string_view key, const gguf::Value& value) {
  for (const auto& [known, earlier] : entries_) {
    if (known != key) continue;
    architecture_.require(earlier == value, fmt::format("layers that differ in {}", key));
    return;
  }
  entries_.emplace_back(key, value);
}

void GgufKeys::add(const GgufKeys& others) {
  for (const auto& [key, value] : others.entries_) add(key, value);
}

bool GgufKeys::contains(std::string_view key) const {
  return std::ranges::any_of(entries_, [&](const auto& entry) { return entry.first == key; });
}

void GgufKeys::write_to(gguf::Metadata& metadata) const {
  for (const auto& [key, value] : entries_)
    metadata.add(fmt::format("{}.{}", architecture_.name, key), value);
}

void GgufLayer::name(std::span<const GgufName> names) {
  for (const auto& [module, pattern] : names) {
    if (GgufTensor* found = find(module)) found->name = fmt::format(fmt::runtime(pattern), index);
  }
}

GgufTensor& GgufLayer::tensor(ModuleName module) {
  GgufTensor* found = find(module);
  KBIT_CHECK(found != nullptr);
  return *found;
}

GgufTensor* GgufLayer::find(ModuleName module) {
  for (GgufTensor& candidate : tensors) {
    if (candidate.spec.id.name == module) return &candidate;
  }
  return nullptr;
}

GgufTensor& GgufLayer::split_off(const GgufTensor& first, std::string_view pattern) {
  GgufTensor& second = tensors.emplace_back(first);
  second.name = fmt::format(fmt::runtime(pattern), index);
  return second;
}

void GgufLayer::add_constant(std::string_view pattern, std::vector<float> values) {
  tensors.push_back(
      GgufTensor::constant(fmt::format(fmt::runtime(pattern), index), std::move(values)));
}

}  // namespace kbit
