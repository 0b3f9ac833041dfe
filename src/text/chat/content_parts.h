// A message's content is a string, or a list of parts such as {"type": "text", "text": "Hello"}.
#pragma once

#include <string_view>

#include "base/json.h"
#include "text/jinja/template.h"

namespace kbit::text {

/// Throws an Error if a part is an image, audio or video. `name` names the part in the message.
void require_text_part(const Json& part, std::string_view name);
/// Throws an Error if a message or a row of data has such input under a key like `images`.
void require_no_media_members(const Json& object, std::string_view prefix);
/// Removes the members that `require_no_media_members` looks at.
void erase_media_members(Json& object);

/// Whether a template prints content only if that is a list of parts, as those of some multimodal
/// models do. Given a string, they silently render an empty turn.
bool renders_only_parts(const jinja::Template& parsed, std::string_view source);
/// Turns each content that is a string into one text part.
void wrap_contents_in_parts(Json& messages);

}  // namespace kbit::text
