#include "text/jinja/sandbox.h"

#include <algorithm>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/strings.h"
#include "text/jinja/values/object.h"

namespace kbit::jinja {
namespace {

/// A macro that calls itself takes about five levels a call, and a level under 2 kB of stack.
constexpr size_t kMaxLevels = 1000;
constexpr const char* kLimitCure = "shorten the input, or use another template";

thread_local Sandbox* active_sandbox = nullptr;

}  // namespace

Sandbox::Sandbox(const Limits& limits) : limits_(limits) {
  KBIT_CHECK(active_sandbox == nullptr);
  active_sandbox = this;
}

Sandbox::~Sandbox() {
  active_sandbox = nullptr;
}

void Sandbox::spend(size_t steps) {
  Sandbox* const self = active_sandbox;
  if (self == nullptr) return;
  check_interrupt();
  if (steps > self->limits_.steps - self->steps_) {
    throw error("rendering takes more than {} steps", self->limits_.steps).cure(kLimitCure);
  }
  self->steps_ += steps;
}

void Sandbox::check_string_size(size_t bytes) {
  const Sandbox* const self = active_sandbox;
  if (self != nullptr && bytes > self->limits_.string_bytes) {
    throw error("a string or the output grows beyond {}", format_bytes(self->limits_.string_bytes))
        .cure(kLimitCure);
  }
}

void Sandbox::acquire(size_t bytes) {
  Sandbox* const self = active_sandbox;
  if (self == nullptr) return;
  if (bytes > self->limits_.memory_bytes - self->bytes_) {
    throw error("rendering needs more than {} of memory", format_bytes(self->limits_.memory_bytes))
        .cure(kLimitCure);
  }
  spend_on_bytes(bytes);
  self->bytes_ += bytes;
}

void Sandbox::release(size_t bytes) noexcept {
  if (Sandbox* const self = active_sandbox) self->bytes_ -= std::min(bytes, self->bytes_);
}

void Sandbox::adopt(std::unique_ptr<Object> object) {
  KBIT_CHECK(active_sandbox != nullptr);
  active_sandbox->objects_.push_back(std::move(object));
}

Sandbox::Level::Level() {
  KBIT_CHECK(active_sandbox != nullptr);
  spend();
  if (active_sandbox->depth_ == kMaxLevels) {
    throw error("recursion goes more than {} levels deep", kMaxLevels).cure(kLimitCure);
  }
  ++active_sandbox->depth_;
}

Sandbox::Level::~Level() {
  --active_sandbox->depth_;
}

}  // namespace kbit::jinja
