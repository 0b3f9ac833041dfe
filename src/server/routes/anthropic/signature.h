// The `signature` of a thinking block, which clients send back unchanged. Nothing is signed here:
// the signature only carries thinking that was omitted from the block's text.
#pragma once

#include <string>
#include <string_view>

namespace kbit::server::anthropic {

/// `omitted` is the thinking that the block does not show, which may be empty.
std::string signature_of(std::string_view omitted);
/// Returns the thinking that a signature carries, or "" for any other signature.
std::string thinking_in(std::string_view signature);

}  // namespace kbit::server::anthropic
