#include "text/tokenizer/byte_level.h"

#include <array>

#include "base/utf8.h"

namespace kbit::text {
namespace {

struct ByteAlphabet {
  std::array<char32_t, 256> letters{};
  std::array<std::optional<char>, 256 + 68> bytes{};
};

// Bytes that are printable in Latin-1 stand for themselves. The other 68 follow from U+0100.
constexpr ByteAlphabet kByteAlphabet = [] {
  ByteAlphabet alphabet;
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet.letters[byte] = printable ? byte : spare++;
    alphabet.bytes[alphabet.letters[byte]] = std::optional(static_cast<char>(byte));
  }
  return alphabet;
}();

}  // namespace

std::string to_byte_level(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) {
    utf8::append(spelling, kByteAlphabet.letters[static_cast<unsigned char>(byte)]);
  }
  return spelling;
}

std::optional<std::string> from_byte_level(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const utf8::Character letter = utf8::first(spelling);
    if (letter.code >= kByteAlphabet.bytes.size() || !kByteAlphabet.bytes[letter.code]) return {};
    bytes += *kByteAlphabet.bytes[letter.code];
    spelling.remove_prefix(letter.length);
  }
  return bytes;
}

}  // namespace kbit::text
