// Chat templates for data that a model's own format cannot express.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "text/chat/chat_format.h"
#include "train/data/sample.h"
#include "train/data/tokens.h"

namespace kbit::train {

/// What conversations hold besides questions and answers.
struct ChatNeeds {
  void add(const ChatSample& chat);

  bool system = false;
  bool tools = false;
  bool calls = false;
  std::set<std::string> result_roles;
};

struct TrainingFormat {
  /// Gives the results of tools the role that the format knows them by.
  void rename_roles(ChatSample& chat) const;

  text::ChatFormat format;
  /// Empty if the format is the model's own.
  std::string fallback_template;
  std::vector<std::string> notices;
  std::map<std::string, std::string> result_roles;
};

/// The model's own format if it meets the needs. Otherwise its template with tools written into the
/// messages, or a plain one if it has none.
TrainingFormat choose_format(const ChatNeeds& needs, const ModelText& model, const EndTokens& ends);

}  // namespace kbit::train
