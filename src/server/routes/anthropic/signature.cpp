#include "server/routes/anthropic/signature.h"

#include <openssl/evp.h>

#include "base/utf8.h"
#include "text/tokenizer/formats/byte_formats.h"

namespace kbit::server::anthropic {
namespace {

/// It is valid base64 itself, so the whole signature is too.
constexpr std::string_view kSignaturePrefix = "kbit";

}  // namespace

std::string signature_of(std::string_view omitted) {
  // OpenSSL writes a terminating null character too.
  std::string encoded((omitted.size() + 2) / 3 * 4 + 1, '\0');
  encoded.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(encoded.data()),
                                 reinterpret_cast<const unsigned char*>(omitted.data()),
                                 static_cast<int>(omitted.size())));
  return encoded.insert(0, kSignaturePrefix);
}

std::string thinking_in(std::string_view signature) {
  if (!signature.starts_with(kSignaturePrefix)) return {};
  std::string text = text::decode_base64(signature.substr(kSignaturePrefix.size())).value_or("");
  if (utf8::find_invalid(text) != std::string::npos) text.clear();
  return text;
}

}  // namespace kbit::server::anthropic
