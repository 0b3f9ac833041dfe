// llama.cpp's conventions for tokenizers, which reading and writing GGUF share.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kbit::text {

/// The values of `tokenizer.ggml.token_type`.
enum class GgufTokenType : std::int32_t {
  normal = 1,
  unknown,
  control,
  user_defined,
  unused,
  byte
};

/// llama.cpp stops at these whatever the file says.
inline constexpr auto kGgufKnownEnds =
    std::to_array<std::string_view>({"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>",
                                     "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"});

/// The other tokens at which today's llama.cpp stops, which kbit does not rely on when it exports.
/// Two of them end a tool call in gpt-oss and in Gemma 4.
inline constexpr auto kGgufOtherEnds =
    std::to_array<std::string_view>({"<eos>", "<|return|>", "<|call|>", "<|tool_response>"});

/// llama.cpp hides control tokens from its chat parser, so files list these special tokens of
/// Gemma 4 as user-defined.
inline constexpr auto kGgufVisibleMarkers = std::to_array<std::string_view>(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", "<|\"|>"});

/// If a model's name contains one of these in any case, its added tokens absorb the white space
/// after them.
inline constexpr auto kGgufPhi3Marks = std::to_array<std::string_view>({"phi-3", "phi3"});

/// What a value of `tokenizer.ggml.pre` says about a byte-level tokenizer.
struct GgufPreTokenizer {
  /// The usual name comes first.
  std::vector<std::string_view> names;
  /// Regular expressions, which split the text in order.
  std::vector<std::string> patterns;
  bool ignore_merges = false;
  // These two apply to a file that has no key for them.
  bool adds_bos = false;
  bool has_nfc = false;
};

std::span<const GgufPreTokenizer> gguf_pre_tokenizers();

}  // namespace kbit::text
