#include "engine/grammar/schema/schema.h"

#include <algorithm>
#include <cstdint>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "engine/grammar/schema/keywords.h"
#include "engine/grammar/schema/references.h"

namespace kbit::grammar {
namespace {

constexpr int kMaxApplicatorDepth = 64;

Error circular_schema_error() {
  return error(
             "the schema keyword '$ref' and the combinations around it lead more than {} levels "
             "deep on one value",
             kMaxApplicatorDepth)
      .cure("let a schema refer to itself only through properties or items");
}

int draft_of(const Json& document) {
  constexpr int kLatest = 2020;
  const Json* given = keyword_of(document, "$schema");
  const std::string uri = given != nullptr && given->is_string() ? given->get<std::string>() : "";
  for (const int draft : {3, 4, 6, 7}) {
    if (uri.find(fmt::format("json-schema.org/draft-0{}/", draft)) == std::string::npos) continue;
    if (draft > 3) return draft;
    throw error("the schema keyword '$schema' names draft 3").cure("use draft 4 or a later one");
  }
  return kLatest;
}

Count count_between(const Json* min, const Json* max, std::int64_t default_min = 0) {
  const auto read = [](const Json* given, std::int64_t otherwise) {
    if (given == nullptr) return otherwise;
    return static_cast<std::int64_t>(
        std::min<long double>(number_of(*given).value_or(0), Count::kUnlimited));
  };
  return {read(min, default_min), read(max, Count::kUnlimited)};
}

Interval interval_of(const Keywords& given) {
  Interval interval;
  for (const bool is_low : {true, false}) {
    const Json* exclusive = given[is_low ? "exclusiveMinimum" : "exclusiveMaximum"];
    for (const Json* bound : {given[is_low ? "minimum" : "maximum"], exclusive}) {
      const std::optional<long double> value = bound != nullptr ? number_of(*bound) : std::nullopt;
      if (!value) continue;
      Interval half;
      (is_low ? half.low : half.high) = {
          *value, bound == exclusive || (exclusive != nullptr && *exclusive == true)};
      interval = interval & half;
    }
  }
  return interval;
}

class SchemaReader {
 public:
  SchemaReader(const Json& document, std::deque<Subschema>& subschemas, WorkBudget& budget)
      : subschemas_(subschemas),
        budget_(budget),
        draft_(draft_of(document)),
        references_(document, draft_, budget),
        anything_(add()),
        nothing_(add({.types = 0})) {}

  const Subschema* read(const Json& document) {
    const Subschema* root = subschema_for(&document);
    // A work list replaces recursion, since a chain of references could overflow the stack.
    while (!pending_.empty()) {
      const auto [schema, subschema] = pending_.back();
      pending_.pop_back();
      fill(Keywords(*schema), *schema, *subschema);
    }
    for (const Subschema& subschema : subschemas_) applicator_depth(subschema, 0);
    return root;
  }

 private:
  Subschema* add(Subschema subschema = {}) {
    budget_.keep(sizeof(Subschema) + 128);
    return &subschemas_.emplace_back(std::move(subschema));
  }

  /// A schema that is only a reference becomes its target. Null gives null.
  const Subschema* subschema_for(const Json* schema) {
    if (schema == nullptr) return nullptr;
    for (int hops = 0; hops < kMaxApplicatorDepth; ++hops) {
      if (const auto known = known_.find(schema); known != known_.end()) return known->second;
      budget_.spend(1 + schema->size());
      const Keywords given(*schema);
      if (given.size() == 0) return *schema == false ? nothing_ : anything_;
      const bool is_nullable = given["nullable"] != nullptr && *given["nullable"] == true;
      // Up to draft 7, nothing beside a reference counts.
      if (given["$ref"] != nullptr && (given.size() == 1 || (draft_ <= 7 && !is_nullable))) {
        schema = &references_.target_of(*schema);
        continue;
      }
      const Subschema* subschema = pending_.emplace_back(schema, add()).second;
      if (is_nullable)
        subschema = add({.choices = {{{subschema, add({.types = json_types::kNull})}}}});
      return known_[schema] = subschema;
    }
    throw circular_schema_error();
  }

  Subschemas subschemas_for(const Json* list) {
    Subschemas all;
    if (list == nullptr) return all;
    budget_.keep(16 * list->size());
    for (const Json& schema : *list) all.push_back(subschema_for(&schema));
    return all;
  }

  void fill(const Keywords& given, const Json& schema, Subschema& own) {
    own.has_limits = given.has_limits();
    if (const Json* type = given["type"]) {
      budget_.spend(type->size());
      own.types = types_named(*type);
    }
    if (given["$ref"] != nullptr)
      own.all_of.push_back(subschema_for(&references_.target_of(schema)));
    read_applicators(given, own);
    read_lists(given, own);
    own.interval = interval_of(given);
    if (const Json* factor = given["multipleOf"]) own.multiple_of = number_of(*factor);
    own.length = count_between(given["minLength"], given["maxLength"]);
    if (const Json* pattern = given["pattern"])
      own.pattern = pattern->get_ref<const std::string&>();
    if (const Json* format = given["format"]) own.format = format->get_ref<const std::string&>();
    read_array_keywords(given, own);
    read_object_keywords(given, own);
  }

  void read_applicators(const Keywords& given, Subschema& own) {
    for (const Subschema* part : subschemas_for(given["allOf"])) own.all_of.push_back(part);
    if (const Json* any = given["anyOf"]) own.choices.push_back({subschemas_for(any)});
    if (const Json* one = given["oneOf"]) own.choices.push_back({subschemas_for(one), true});
    if (const Json* negated = given["not"]) own.none_of.push_back(subschema_for(negated));
    if (given["if"] != nullptr && (given["then"] != nullptr || given["else"] != nullptr)) {
      const Subschema* condition = subschema_for(given["if"]);
      Subschema* met = add({.all_of = {condition}});
      Subschema* unmet = add({.none_of = {condition}});
      if (given["then"] != nullptr) met->all_of.push_back(subschema_for(given["then"]));
      if (given["else"] != nullptr) unmet->all_of.push_back(subschema_for(given["else"]));
      own.choices.push_back({{met, unmet}});
    }
    for (const char* keyword : {"dependencies", "dependentRequired", "dependentSchemas"}) {
      if (given[keyword] == nullptr) continue;
      for (const auto& [name, needed] : given[keyword]->get_ref<const Json::object_t&>())
        read_dependency(name, needed, own);
    }
  }

  void read_dependency(const std::string& name, const Json& needed, Subschema& own) {
    const auto having_name = [&] {
      return add({.types = json_types::kObject, .has_limits = true, .required = {name}});
    };
    if (!needed.is_array()) {
      const Subschema* present = having_name();
      own.choices.push_back(
          {{add({.none_of = {present}}), add({.all_of = {present, subschema_for(&needed)}})}});
      return;
    }
    for (const Json& other : needed) {
      Subschema* lacking_other = having_name();
      const auto& other_name = other.get_ref<const std::string&>();
      lacking_other->properties[lacking_other->property_order.emplace_back(other_name)] = nothing_;
      own.none_of.push_back(lacking_other);
    }
  }

  void read_lists(const Keywords& given, Subschema& own) {
    const auto limit_to = [&](Subschema& subschema, std::vector<const Json*> values) {
      ValueList& list = subschema.listed.emplace(ValueList{std::move(values)});
      unsigned types = 0;
      for (const Json* value : list.values) {
        types |= type_of_value(*value);
        budget_.keep(96 + 2 * list.canonical_texts.insert(canonical_text(*value)).first->size());
      }
      subschema.types &= types;
    };
    if (const Json* constant = given["const"]) limit_to(own, {constant});
    if (const Json* list = given["enum"]) {
      Subschema* holder = own.listed ? add({.has_limits = true}) : &own;
      if (holder != &own) own.all_of.push_back(holder);
      std::vector<const Json*> values;
      for (const Json& value : *list) values.push_back(&value);
      limit_to(*holder, std::move(values));
    }
  }

  void read_array_keywords(const Keywords& given, Subschema& own) {
    // Before draft 2020-12, `prefixItems` and `items` were called `items` and `additionalItems`.
    const bool is_older = given["items"] != nullptr && given["items"]->is_array();
    own.prefix_items = subschemas_for(given[is_older ? "items" : "prefixItems"]);
    own.items = subschema_for(given[is_older ? "additionalItems" : "items"]);
    own.item_count = count_between(given["minItems"], given["maxItems"]);
    own.has_unique_items = given["uniqueItems"] != nullptr && *given["uniqueItems"] == true;
    own.contains = subschema_for(given["contains"]);
    own.contains_count = count_between(given["minContains"], given["maxContains"], 1);
  }

  void read_object_keywords(const Keywords& given, Subschema& own) {
    if (const Json* named = given["properties"]) {
      own.lists_properties = true;
      budget_.keep(96 * named->size());
      for (const auto& [name, schema] : named->get_ref<const Json::object_t&>())
        own.properties[own.property_order.emplace_back(name)] = subschema_for(&schema);
    }
    if (const Json* patterned = given["patternProperties"]) {
      budget_.keep(48 * patterned->size());
      for (const auto& [pattern, schema] : patterned->get_ref<const Json::object_t&>())
        own.pattern_properties.emplace_back(pattern, subschema_for(&schema));
    }
    if (const Json* required = given["required"]) {
      budget_.keep(32 * required->size());
      for (const Json& name : *required)
        own.required.emplace_back(name.get_ref<const std::string&>());
    }
    own.additional_properties = subschema_for(given["additionalProperties"]);
    own.property_names = subschema_for(given["propertyNames"]);
    own.property_count = count_between(given["minProperties"], given["maxProperties"]);
  }

  /// Returns how deeply applicators nest in `subschema`, which lies `above` levels deep itself.
  int applicator_depth(const Subschema& subschema, int above) {
    if (!subschema.has_applicators()) return 0;
    const auto known = depths_.find(&subschema);
    int depth = known != depths_.end() ? known->second : 0;
    if (above + depth > kMaxApplicatorDepth) throw circular_schema_error();
    if (known != depths_.end()) return depth;
    const auto descend = [&](const Subschemas& parts) {
      for (const Subschema* part : parts)
        depth = std::max(depth, 1 + applicator_depth(*part, above + 1));
    };
    descend(subschema.all_of);
    descend(subschema.none_of);
    for (const Choice& choice : subschema.choices) descend(choice.branches);
    return depths_[&subschema] = depth;
  }

  std::deque<Subschema>& subschemas_;
  WorkBudget& budget_;
  int draft_;
  References references_;
  const Subschema* anything_;
  const Subschema* nothing_;
  std::map<const Json*, const Subschema*> known_;
  std::vector<std::pair<const Json*, Subschema*>> pending_;
  std::map<const Subschema*, int> depths_;
};

}  // namespace

Schema::Schema(const Json& document, WorkBudget& budget)
    : root_(SchemaReader(document, subschemas_, budget).read(document)) {}

std::set<std::string_view> Schema::patterns() const {
  std::set<std::string_view> found;
  for (const Subschema& subschema : subschemas_) {
    if (subschema.pattern) found.insert(*subschema.pattern);
    for (const auto& [pattern, value] : subschema.pattern_properties) found.insert(pattern);
  }
  return found;
}

}  // namespace kbit::grammar
