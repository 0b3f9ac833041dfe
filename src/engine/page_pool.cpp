#include "engine/page_pool.h"

#include <algorithm>

#include "base/error.h"

namespace kbit {

PagePool::PagePool(int pages) : pages_(pages) {
  for (PageId id = 0; id < pages; ++id) pages_[id].place = idle_.insert(idle_.end(), id);
}

PagePool::Key PagePool::key_of(PrefixId parent, std::span<const TokenId> tokens) {
  KBIT_CHECK(tokens.size() == kPageTokens);
  Key key{parent, {}};
  std::ranges::copy(tokens, key.second.begin());
  return key;
}

void PagePool::hold(PageId id) {
  if (pages_[id].holders++ == 0) held_.splice(held_.end(), idle_, pages_[id].place);
}

PageId PagePool::allocate() {
  KBIT_CHECK(!idle_.empty());
  const PageId id = idle_.front();
  if (const auto entry = std::exchange(pages_[id].entry, std::nullopt)) index_.erase(*entry);
  hold(id);
  return id;
}

void PagePool::release(PageId id) {
  Page& page = pages_[id];
  KBIT_CHECK(page.holders > 0);
  if (--page.holders == 0)
    idle_.splice(page.entry ? idle_.end() : idle_.begin(), held_, page.place);
}

PrefixId PagePool::publish(PageId id, PrefixId parent, std::span<const TokenId> tokens) {
  const auto [entry, is_new] = index_.try_emplace(key_of(parent, tokens), id, ++last_prefix_);
  if (is_new) pages_[id].entry = entry;
  return entry->second.second;
}

std::optional<std::pair<PageId, PrefixId>> PagePool::share(PrefixId parent,
                                                           std::span<const TokenId> tokens) {
  const auto found = index_.find(key_of(parent, tokens));
  if (found == index_.end()) return std::nullopt;
  hold(found->second.first);
  return found->second;
}

}  // namespace kbit
