#include <atomic>
#include <cstdlib>
#include <new>

#include "engine/tiny_engine.h"
#include "support/support.h"

namespace {
std::atomic<long> allocations{0};
}

// NOLINTBEGIN: counting needs the global operators.
void* operator new(size_t size) {
  ++allocations;
  return std::malloc(size);
}
void* operator new(size_t size, std::align_val_t alignment) {
  ++allocations;
  return std::aligned_alloc(static_cast<size_t>(alignment), size);
}
// NOLINTEND

namespace kbit {
namespace {

void expect_no_allocations(const std::string& changes) {
  test::TinyEngine engine({.threads = 2, .changes = changes});
  for (int i = 0; i < 3; ++i) {
    engine->submit({.prompt = test::random_prompt(9, i),
                    .max_tokens = 200,
                    .sampling = {.repetition_penalty = 1.1F, .temperature = 1, .top_p = 0.9F}});
  }
  for (int step = 0; step < 2; ++step) engine->step();
  const long before = allocations;
  ASSERT_GT(before, 0);
  for (int step = 0; step < 100; ++step) engine->step();
  EXPECT_EQ(allocations, before) << changes;
}

TEST(Engine, ADecodingStepAllocatesNothing) {
  for (const auto& [name, changes] : test::tiny_variants()) expect_no_allocations(changes);
}

TEST(Engine, AStepWithDraftTokensAllocatesNothing) {
  for (const char* name : {"llama", "qwen3_5"}) {
    const std::string& changes = test::tiny_variants().at(name);
    test::TinyEngine engine({.threads = 2,
                             .changes = changes,
                             .speculative = true,
                             .draft = test::TinyDraft{.changes = changes}});
    const Request request{.prompt = test::random_prompt(9, 0),
                          .max_tokens = 300,
                          .sampling = {.repetition_penalty = 1.1F, .temperature = 1}};
    // The first request grows the pool of temporaries to the size of the longest draft.
    engine->submit(request);
    engine.drain();
    engine->submit(request);
    for (int step = 0; step < 4; ++step) engine->step();
    const long before = allocations;
    const std::int64_t accepted = engine->accepted_tokens();
    for (int step = 0; step < 20; ++step) engine->step();
    EXPECT_EQ(allocations, before) << name;
    EXPECT_GT(engine->accepted_tokens(), accepted + 20) << name;
  }
}

}  // namespace
}  // namespace kbit
