#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/chat_format.h"
#include "text/output/output_syntax.h"

namespace kbit::text {

/// Finds what a format does with a sequence of roles, by rendering a short sample.
class RoleProbe {
 public:
  enum class Outcome { shown, dropped, refused };
  /// The roles of answers with one call, with two, and with nothing at all.
  static constexpr std::string_view kCall = "assistant with a call";
  static constexpr std::string_view kTwoCalls = "assistant with two calls";
  static constexpr std::string_view kEmptyAnswer = "assistant without content";
  using Roles = std::vector<std::string_view>;

  /// `format` and `syntax` must outlive the probe.
  RoleProbe(const ChatFormat& format, const OutputSyntax& syntax, bool has_tools)
      : format_(format), syntax_(syntax), has_tools_(has_tools) {}

  /// Returns what becomes of the messages that are neither the user's nor the assistant's.
  Outcome outcome(const Roles& roles);
  bool refuses(const Roles& roles) { return outcome(roles) == Outcome::refused; }
  bool refuses_system_role() { return refuses({"system", "user"}) && !refuses({"user"}); }

 private:
  Outcome render(const Roles& roles) const;

  const ChatFormat& format_;
  const OutputSyntax& syntax_;
  bool has_tools_;
  std::map<std::string, Outcome> known_;
};

}  // namespace kbit::text
