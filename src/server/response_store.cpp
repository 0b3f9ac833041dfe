#include "server/response_store.h"

#include <algorithm>
#include <iterator>
#include <list>
#include <utility>

#include "base/error.h"

namespace kbit::server {
namespace {

constexpr Reservation::Purpose kStoredConversation{"its stored items", "start a new conversation"};

/// A bound on what a string takes as the key of a map, with the node and malloc's headers.
std::uint64_t stored_bytes(const std::string& text) {
  return 128 + text.size();
}

}  // namespace

class ResponseStore::Partition {
 public:
  /// The text of each distinct item, and the number of references to it.
  using Items = std::map<std::string, size_t>;

  struct Entry {
    std::string id;
    std::string json;
    std::vector<Items::iterator> items;
    std::vector<std::string> output_ids;
    /// What the entry takes apart from the texts of its items.
    std::uint64_t bytes;
  };

  explicit Partition(std::shared_ptr<RequestMemory> memory) : memory_(std::move(memory)) {}

  bool add(StoredResponse response, std::uint64_t limit) {
    std::uint64_t own = sizeof(Entry) + stored_bytes(response.json) +
                        2 * stored_bytes(response.id) +
                        response.items.size() * sizeof(Items::iterator);
    for (const std::string& id : response.output_ids) own += 2 * stored_bytes(id);
    std::uint64_t alone = own;
    for (const std::string& item : response.items) alone += stored_bytes(item);
    if (alone > limit || !memory_.try_cover(alone)) return false;

    response.json.shrink_to_fit();
    Entry& entry = entries_.emplace_front(Entry{
        std::move(response.id), std::move(response.json), {}, std::move(response.output_ids), own});
    bytes_ += own;
    entry.items.reserve(response.items.size());
    for (const std::string& text : response.items) {
      const auto [item, is_new] = items_.try_emplace(text, 0);
      if (is_new) bytes_ += stored_bytes(text);
      ++item->second;
      entry.items.push_back(item);
    }
    by_id_.emplace(entry.id, entries_.begin());
    for (const std::string& id : entry.output_ids) by_id_.emplace(id, entries_.begin());

    // The new entry stays, since it fits alone.
    evict_down_to(limit);
    return true;
  }

  void evict_down_to(std::uint64_t limit) {
    while (entries_.size() > kMaxResponsesPerKey || bytes_ > limit || !memory_.try_cover(bytes_))
      erase(std::prev(entries_.end()));
    memory_.shrink_to(bytes_);
  }

  bool remove(const std::string& id) {
    if (use_response(id) == nullptr) return false;
    erase(entries_.begin());
    memory_.shrink_to(bytes_);
    return true;
  }

  /// Returns the entry that has this id, or an output item with it, and marks it as recently used.
  const Entry* use(const std::string& id) {
    const auto found = by_id_.find(id);
    if (found == by_id_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &entries_.front();
  }

  const Entry* use_response(const std::string& id) {
    const Entry* entry = use(id);
    return entry != nullptr && entry->id == id ? entry : nullptr;
  }

 private:
  void erase(std::list<Entry>::iterator entry) {
    for (const Items::iterator& item : entry->items) {
      if (--item->second > 0) continue;
      bytes_ -= stored_bytes(item->first);
      items_.erase(item);
    }
    for (const std::string& id : entry->output_ids) by_id_.erase(id);
    by_id_.erase(entry->id);
    bytes_ -= entry->bytes;
    entries_.erase(entry);
  }

  Reservation memory_;
  std::uint64_t bytes_ = 0;
  Items items_;
  /// The most recently used entry comes first.
  std::list<Entry> entries_;
  /// The entries by their ids, and by those of their output items.
  std::map<std::string, std::list<Entry>::iterator> by_id_;
};

Error not_stored(std::string_view id) {
  return error(
             "'{}' is not stored under this API key: its response was made with store=false, or "
             "has been deleted or evicted, or the server has restarted",
             id.substr(0, 100))
      .cure("send the whole conversation as input");
}

ResponseStore::ResponseStore(std::shared_ptr<RequestMemory> memory, size_t api_keys)
    : memory_(std::move(memory)), partition_count_(std::max<size_t>(api_keys, 1)) {}

ResponseStore::~ResponseStore() = default;

ResponseStore::Partition& ResponseStore::partition_of(std::string_view api_key) {
  std::unique_ptr<Partition>& partition = partitions_[std::string(api_key)];
  if (!partition) partition = std::make_unique<Partition>(memory_);
  return *partition;
}

std::uint64_t ResponseStore::partition_limit(std::uint64_t capacity) const {
  // With so small a part, a full store leaves room for the largest request that is allowed.
  return capacity / 16 / partition_count_;
}

void ResponseStore::make_room(std::uint64_t bytes) {
  const std::uint64_t capacity = memory_->capacity();
  const std::uint64_t limit = partition_limit(capacity - std::min(capacity, bytes));
  const std::lock_guard lock(mutex_);
  for (const auto& [key, partition] : partitions_) partition->evict_down_to(limit);
}

bool ResponseStore::add(std::string_view api_key, StoredResponse response) {
  KBIT_CHECK(response.output_ids.size() <= response.items.size());
  const std::uint64_t limit = partition_limit(memory_->capacity());
  const std::lock_guard lock(mutex_);
  return partition_of(api_key).add(std::move(response), limit);
}

bool ResponseStore::remove(std::string_view api_key, const std::string& id) {
  const std::lock_guard lock(mutex_);
  return partition_of(api_key).remove(id);
}

std::optional<std::string> ResponseStore::find_response(std::string_view api_key,
                                                        const std::string& id,
                                                        Reservation& memory) {
  const std::lock_guard lock(mutex_);
  const Partition::Entry* entry = partition_of(api_key).use_response(id);
  if (entry == nullptr) return std::nullopt;
  memory.add(stored_bytes(entry->json), kStoredConversation);
  return entry->json;
}

std::optional<std::vector<std::string>> ResponseStore::find_conversation(std::string_view api_key,
                                                                         const std::string& id,
                                                                         Reservation& memory) {
  const std::lock_guard lock(mutex_);
  const Partition::Entry* entry = partition_of(api_key).use_response(id);
  if (entry == nullptr) return std::nullopt;
  std::vector<std::string> texts;
  for (const auto& item : entry->items) {
    memory.add(stored_bytes(item->first), kStoredConversation);
    texts.push_back(item->first);
  }
  return texts;
}

std::optional<std::string> ResponseStore::find_output_item(std::string_view api_key,
                                                           const std::string& item_id,
                                                           Reservation& memory) {
  const std::lock_guard lock(mutex_);
  const Partition::Entry* entry = partition_of(api_key).use(item_id);
  if (entry == nullptr || entry->id == item_id) return std::nullopt;
  const auto from_end = entry->output_ids.end() - std::ranges::find(entry->output_ids, item_id);
  const std::string& text = (*(entry->items.end() - from_end))->first;
  memory.add(stored_bytes(text), kStoredConversation);
  return text;
}

}  // namespace kbit::server
