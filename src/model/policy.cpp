#include "model/policy.h"

#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/error.h"

namespace kbit {
namespace {

template <class T>
T option_value(std::string_view option, std::string_view value,
               std::initializer_list<std::pair<std::string_view, T>> choices) {
  std::vector<std::string_view> names;
  for (const auto& [name, choice] : choices) {
    if (name == value) return choice;
    names.push_back(name);
  }
  throw error("{} '{}' is not supported", option, value)
      .cure("choose one of {}", fmt::join(names, ", "));
}

}  // namespace

Policy::Policy(const LoadOptions& options)
    : quant_(option_value<std::optional<Storage>>("--quant",
                                                  options.quant.empty() ? "nf4" : options.quant,
                                                  {{"nf4", Storage::nf4}, {"none", std::nullopt}})),
      double_quant_(options.double_quant.value_or(quant_.has_value())),
      dtype_(option_value<std::optional<DType>>("--dtype", options.dtype,
                                                {{"auto", std::nullopt},
                                                 {"float32", DType::float32},
                                                 {"bfloat16", DType::bfloat16},
                                                 {"float16", DType::float16}})),
      compute_(option_value<Compute>("--compute-dtype", options.compute_dtype,
                                     {{"auto", Compute::fast}, {"float32", Compute::float32}})),
      dummy_weights_(option_value<bool>("--load-format", options.load_format,
                                        {{"auto", false}, {"dummy", true}})) {
  if (double_quant_ && !quant_) {
    throw error("--double-quant applies to 4-bit weights, but --quant is none")
        .cure("drop one of the two");
  }
}

StorageChoice Policy::choose(const ModuleSpec& module, DType dtype) const {
  if (module.kind == ModuleKind::norm) return {Storage::float32, "norms run in float32"};
  if (module.kind == ModuleKind::table) return {storage_of(dtype), "embeddings are only looked up"};
  if (!quant_) return {storage_of(dtype), "--quant none"};
  if (module.id.role == Role::head) return {storage_of(dtype), "the head is protected"};
  return {*quant_, "a linear layer"};
}

}  // namespace kbit
