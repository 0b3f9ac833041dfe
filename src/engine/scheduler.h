#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "engine/page_pool.h"

namespace kbit {

/// What the scheduler knows of a request.
struct Sequence {
  /// The prompt, then what has been generated.
  std::vector<TokenId> tokens;
  /// Whether it may start from pages that others computed, and leave its own for them.
  bool shares_pages = true;

  /// The cache holds this many of the tokens, in `pages`.
  int computed = 0;
  std::vector<PageId> pages;
  /// The first `published` pages are in the pool's index, and make `prefix`.
  int published = 0;
  PrefixId prefix = kEmptyPrefix;
  /// What `prefix` started from.
  PrefixId root = kEmptyPrefix;

  int remaining() const { return static_cast<int>(tokens.size()) - computed; }
};

/// The next `tokens` uncomputed tokens of a sequence.
struct Chunk {
  Sequence* sequence;
  int tokens;
};

struct SchedulerLimits {
  int pages;
  int batch_tokens;
  int batch_sequences;
};

/// Decides what each forward pass computes, first come first served. Long prompts go in chunks
/// beside the sequences that are decoding. When pages run out, the youngest sequence gives up its
/// own and is computed again later. Works on ids alone.
class Scheduler {
 public:
  /// A sequence that grows past `switch_length` tokens is computed again from its start.
  explicit Scheduler(const SchedulerLimits& limits, std::optional<int> switch_length = {});

  /// `sequence` must stay in place until it is removed, and never outgrow the whole pool.
  void add(Sequence& sequence);
  void remove(Sequence& sequence);
  bool idle() const { return running_.empty() && waiting_.empty(); }
  int available_pages() const { return pool_.available(); }

  /// The next batch, with pages for all of it. Valid until the next call.
  std::span<const Chunk> plan();
  /// Records that the planned batch has been computed.
  void commit();

 private:
  PrefixId root_of(const Sequence& sequence) const;
  bool admit(Sequence& sequence);
  /// Gives the youngest sequences' pages to this one until `tokens` more fit. False if that takes
  /// its own.
  bool grow(Sequence& sequence, int tokens);
  void publish(Sequence& sequence);
  void vacate(Sequence& sequence);

  SchedulerLimits limits_;
  std::optional<int> switch_length_;
  PagePool pool_;
  /// The oldest first.
  std::vector<Sequence*> running_;
  std::deque<Sequence*> waiting_;
  std::vector<Chunk> batch_;
};

}  // namespace kbit
