// The stored responses of the Responses API, which `previous_response_id` continues.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/request_memory.h"

namespace kbit::server {

/// A response with its whole conversation, so that it outlives the responses that it continues.
struct StoredResponse {
  std::string id;
  /// The response as its client got it.
  std::string json;
  /// The JSON text of each item of the conversation. The response's output comes last.
  std::vector<std::string> items;
  /// The id of each output item.
  std::vector<std::string> output_ids;
};

/// An in-memory LRU store with a partition for each API key, so that no key can read or evict what
/// another has stored. A partition holds equal items once, so a long chat takes linear memory. It
/// is thread-safe.
class ResponseStore {
 public:
  static constexpr size_t kMaxResponsesPerKey = 1024;

  /// The partitions get equal parts of a sixteenth of `memory`, and reserve only what they hold.
  ResponseStore(std::shared_ptr<RequestMemory> memory, size_t api_keys);
  ~ResponseStore();

  /// Evicts the key's least recently used responses as needed. Returns false, and evicts nothing,
  /// if the response alone exceeds the partition or the memory that requests leave.
  bool add(std::string_view api_key, StoredResponse response);
  /// Returns false if the key has no such response.
  bool remove(std::string_view api_key, const std::string& id);

  /// Evicts what the store may no longer hold once `bytes` of the memory are set aside.
  void make_room(std::uint64_t bytes);

  // Each look-up counts as a use of the response, and adds the size of its result to `memory`.
  std::optional<std::string> find_response(std::string_view api_key, const std::string& id,
                                           Reservation& memory);
  std::optional<std::vector<std::string>> find_conversation(std::string_view api_key,
                                                            const std::string& id,
                                                            Reservation& memory);
  std::optional<std::string> find_output_item(std::string_view api_key, const std::string& item_id,
                                              Reservation& memory);

 private:
  class Partition;
  Partition& partition_of(std::string_view api_key);
  std::uint64_t partition_limit(std::uint64_t capacity) const;

  const std::shared_ptr<RequestMemory> memory_;
  const size_t partition_count_;
  std::mutex mutex_;
  std::map<std::string, std::unique_ptr<Partition>, std::less<>> partitions_;
};

/// The error for an id that a look-up did not find.
Error not_stored(std::string_view id);

}  // namespace kbit::server
