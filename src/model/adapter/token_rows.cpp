#include "model/adapter/token_rows.h"

#include <algorithm>
#include <map>
#include <set>

#include "model/adapter/matching.h"

namespace kbit {
namespace {

constexpr ModuleId kEmbeddingId{ModuleName::embedding};
constexpr ModuleId kHeadId{ModuleName::head};

/// Whether the adapter has LoRA on the module, or trains all of it.
bool changes_all_rows(const AdapterPlan& plan, ModuleId id) {
  return std::ranges::any_of(plan.tensors, [&](const AdapterTensor& tensor) {
    return tensor.site.spec.id == id && !tensor.is_frozen &&
           (tensor.is_lora() || tensor.kind == AdapterTensor::Kind::weight);
  });
}

const Site& site_of_tokens(const std::string& name, const std::vector<Site>& sites) {
  if (name.empty()) return sites.front();
  const auto found = std::ranges::find_if(sites, [&](const Site& site) {
    return (site.spec.kind == ModuleKind::embedding || site.spec.id == kHeadId) &&
           site.path.ends_with(name);
  });
  if (found != sites.end()) return *found;
  throw error("trainable_token_indices names '{}', which is no embedding or head of the model",
              name)
      .cure("use {} or {}", sites.front().path, sites.back().path);
}

void check_tokens(const Site& site, const std::vector<TokenId>& ids) {
  std::set<TokenId> seen;
  for (const TokenId id : ids) {
    if (id >= 0 && id < site.spec.rows && seen.insert(id).second) continue;
    throw error("trainable_token_indices has the id {} for {}", id, site.path)
        .cure("list ids from 0 to {}, each once", site.spec.rows - 1);
  }
}

}  // namespace

void list_token_rows(AdapterPlan& plan, const std::vector<Site>& sites, const LoadPlan& model) {
  std::map<ModuleId, AdapterTensor> tensors;
  for (const auto& [name, ids] : plan.config.trainable_tokens) {
    const Site& site = site_of_tokens(name, sites);
    check_tokens(site, ids);
    if (changes_all_rows(plan, site.spec.id) ||
        (site.spec.id == kHeadId ? model.spec.head.normalize_rows
                                 : model.spec.normalizes_embeddings)) {
      throw error(
          "trainable_token_indices cannot apply to {}, which is a target, is in "
          "modules_to_save or normalizes its rows",
          site.path)
          .cure("drop one of the two");
    }
    tensors.insert_or_assign(site.spec.id, AdapterTensor(site, ids));
  }
  if (const auto embedding = tensors.find(kEmbeddingId);
      embedding != tensors.end() && model.has_tied_head() && !changes_all_rows(plan, kHeadId)) {
    const auto head = tensors.find(kHeadId);
    if (head == tensors.end() || head->second.tokens == embedding->second.tokens) {
      embedding->second.tied_module = kHeadId;
      tensors.erase(kHeadId);
    }
  }
  for (auto& [id, tensor] : tensors) plan.tensors.push_back(std::move(tensor));
}

void add_token_rows(AdapterPlan& plan, const LoadPlan& model, const std::vector<TokenId>& embedding,
                    const std::vector<TokenId>& head) {
  // The adapter's own rows stay first, since those are the ones that its file has.
  std::map<ModuleId, std::vector<TokenId>> lists;
  std::map<ModuleId, std::optional<StoredTensor>> stored;
  for (const AdapterTensor& tensor : plan.tensors) {
    if (tensor.kind != AdapterTensor::Kind::token_rows) continue;
    lists[tensor.site.spec.id] = tensor.tokens;
    stored[tensor.site.spec.id] = tensor.stored;
  }
  bool has_grown = false;
  const auto extend = [&](ModuleId id, const std::vector<TokenId>& ids) {
    if (changes_all_rows(plan, id) || (id == kHeadId && model.spec.head.normalize_rows)) return;
    for (const TokenId token : ids) {
      if (std::ranges::count(lists[id], token) > 0) continue;
      lists[id].push_back(token);
      has_grown = true;
    }
  };
  const bool is_tied = model.has_tied_head();
  // PEFT would tie the rows to a head that is adapted already, and then fail.
  if (is_tied && changes_all_rows(plan, kHeadId)) return;
  const bool shares_rows =
      is_tied && !lists.contains(kHeadId) && !changes_all_rows(plan, kEmbeddingId);
  extend(kEmbeddingId, embedding);
  extend(shares_rows ? kEmbeddingId : kHeadId, head);
  if (!has_grown) return;

  const std::vector<Site> sites = sites_of(model, ExpertLayout::stacked, {});
  plan.config.trainable_tokens.clear();
  for (const Site& site : sites) {
    if (const auto found = lists.find(site.spec.id); found != lists.end())
      plan.config.trainable_tokens.emplace_back(suffixes_of(site.path).back(), found->second);
  }
  std::erase_if(plan.tensors, [](const AdapterTensor& tensor) {
    return tensor.kind == AdapterTensor::Kind::token_rows;
  });
  const size_t first = plan.tensors.size();
  list_token_rows(plan, sites, model);
  for (AdapterTensor& tensor : std::span(plan.tensors).subspan(first))
    tensor.stored = stored[tensor.site.spec.id];
  // PEFT looks for a copy of the base's table inside the module that wraps it.
  for (AdapterTensor& copy : plan.tensors) {
    const ModuleId id = copy.site.spec.id;
    if (!copy.is_frozen || !lists.contains(shares_rows ? kEmbeddingId : id)) continue;
    copy.name = AdapterTensor(copy.site, copy.kind, 0, "token_adapter.base_layer").name;
  }
}

}  // namespace kbit
