// Finds a config's family among those that registry.inc lists.
#include <algorithm>
#include <set>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/strings.h"
#include "model/families/families.h"

namespace kbit {

#define KBIT_REGISTER(Type, name) extern const Type name;
#include "model/families/registry.inc"
#undef KBIT_REGISTER

namespace {

/// Holds each family, and each wrapper once for each of its text models.
class Registry {
 public:
  struct Entry {
    Family family;
    /// The `model_type` of the text model.
    std::string_view text_type;
  };

  Registry() {
#define KBIT_REGISTER(Type, name) add(name);
#include "model/families/registry.inc"
#undef KBIT_REGISTER
    // A text model that was saved alone may still have its wrapper's tensor names.
    for (Entry& alone : entries_) {
      if (!alone.family.model_type.ends_with("_text")) continue;
      for (const Entry& other : entries_) {
        if (other.family.is_wrapped && other.text_type == alone.text_type)
          alone.family.wrapper = other.family.wrapper;
      }
    }
  }

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  void add(const Family& family) { entries_.push_back({family, family.model_type}); }
  void add(const Wrapper& wrapper) {
    for (const Family* text : wrapper.text_models) {
      add(*text);
      Family& family = entries_.back().family;
      family.model_type = wrapper.model_type;
      family.architectures = wrapper.architectures;
      family.wrapper = &wrapper;
      family.is_wrapped = true;
    }
  }

  std::vector<Entry> entries_;
};

/// Describes a model that is neither a causal LM nor a sequence classifier. Otherwise empty.
std::string_view other_kind(const Config& config, const std::vector<std::string>& classes) {
  if (config.flag("is_encoder_decoder")) return "an encoder-decoder model";
  for (const std::string& name : classes) {
    if (name.ends_with("ForSequenceClassification")) continue;
    if (name.ends_with("Classification") || name.ends_with("QuestionAnswering") ||
        name.ends_with("RewardModel")) {
      return "a model with another classification head than ForSequenceClassification's";
    }
  }
  return {};
}

/// Chooses among the entries of one `model_type` by the type of their text model.
const Family& with_text_model(const std::vector<const Registry::Entry*>& entries,
                              const Config& config) {
  const Family& usual = entries.front()->family;
  const Config text = usual.text_config(config);
  const auto type = text.get<std::string>("model_type");
  if (!type || *type == usual.model_type) return usual;
  std::vector<std::string_view> types;
  for (const Registry::Entry* entry : entries) {
    if (entry->text_type == *type) return entry->family;
    types.push_back(entry->text_type);
  }
  throw text.unsupported("model_type", fmt::to_string(fmt::join(types, " or ")));
}

}  // namespace

const Family& family_of(const Config& config) {
  const auto type = config.get<std::string>("model_type");
  if (!type) throw config.bad_value("model_type", "the name of an architecture");
  const auto classes = config.list<std::string>("architectures");
  const std::string named =
      *type + (classes.empty() ? "" : fmt::format(" ({})", fmt::join(classes, ", ")));
  if (const std::string_view kind = other_kind(config, classes); !kind.empty()) {
    throw error("the architecture {} in {} is {}, which is not supported", named, config.origin(),
                kind)
        .cure("choose a decoder-only model that generates text");
  }

  static const Registry kRegistry;
  std::set<std::string_view> types;
  std::vector<const Registry::Entry*> found;
  for (const Registry::Entry& entry : kRegistry.entries()) {
    types.insert(entry.family.model_type);
    if (entry.family.model_type == *type) found.push_back(&entry);
  }
  const CurableError refusal =
      error("the architecture {} in {} is not supported", named, config.origin());
  if (found.empty())
    throw refusal.cure("choose a model of a supported type: {}", fmt::join(types, ", "));

  // Early conversions spell the class LLaMAForCausalLM.
  const auto is_listed = [&](std::string_view ours) {
    return std::ranges::count(classes, ascii_lower(ours), ascii_lower) > 0;
  };
  const Family& family = found.front()->family;
  const auto has_no_lm_head = [&](const std::string& name) {
    return family.is_classifier(name) || family.is_base_model(name);
  };
  if (!classes.empty() && std::ranges::none_of(family.architectures, is_listed) &&
      std::ranges::none_of(classes, has_no_lm_head))
    throw refusal.cure("choose a model of the class {}", family.architectures.front());
  return with_text_model(found, config);
}

}  // namespace kbit
