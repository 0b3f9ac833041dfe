// Fallback chat templates, for data that a model's own chat format cannot express.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "text/chat/chat_format.h"
#include "train/compat_version.h"
#include "train/data/sample.h"
#include "train/data/tokens.h"

namespace kbit::train {

/// The features that the conversations use besides user and assistant text.
struct ChatNeeds {
  void add(const ChatSample& chat);

  bool system = false;
  bool tools = false;
  bool calls = false;
  std::set<std::string> result_roles;
};

struct TrainingFormat {
  /// Renames the roles of tool results to those that the format knows.
  void rename_roles(ChatSample& chat) const;

  text::ChatFormat format;
  /// The fallback template's source, or empty if the format is the model's own.
  std::string fallback_template;
  std::vector<std::string> notices;
  std::map<std::string, std::string> result_roles;
};

/// Returns the model's own format if it meets `needs`. Otherwise it returns the model's template
/// with tools written into the messages, or a plain template if the model has none.
TrainingFormat choose_format(const ChatNeeds& needs, const ModelText& model, const EndTokens& ends,
                             CompatVersion compat = kCurrentCompatVersion);

}  // namespace kbit::train
