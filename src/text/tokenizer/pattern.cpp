#include "text/tokenizer/pattern.h"

#include <array>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>

#define ONIG_ESCAPE_UCHAR_COLLISION
#include <oniguruma.h>

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/tokenizer/unicode.h"

namespace kbit::text {
namespace {

const OnigUChar* onig_bytes(const char* text) {
  return reinterpret_cast<const OnigUChar*>(text);
}

std::string onig_message(int code, OnigErrorInfo* info) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> message{};
  const int length = onig_error_code_to_str(message.data(), code, info);
  return {message.begin(), message.begin() + length};
}

std::shared_ptr<OnigRegexType> compile_regex(const std::string& source, OnigSyntaxType* syntax) {
  // Searching is safe from any thread, but compiling touches global tables.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  OnigEncoding encoding = ONIG_ENCODING_UTF8;
  onig_initialize(&encoding, 1);

  OnigRegex regex = nullptr;
  OnigErrorInfo info{};
  const OnigUChar* begin = onig_bytes(source.data());
  const int status =
      onig_new(&regex, begin, begin + source.size(), ONIG_OPTION_NONE, encoding, syntax, &info);
  if (status != ONIG_NORMAL) {
    throw error("the regular expression '{}' is malformed: {}", source,
                onig_message(status, &info));
  }
  return {regex, onig_free};
}

void search_regex(OnigRegex regex, std::string_view text, const Pattern::MatchSink& on_match) {
  constexpr size_t kMaxBytes = std::numeric_limits<int>::max();
  if (text.size() > kMaxBytes) {
    throw error("a text of {} is too long to tokenize at once", format_bytes(text.size()))
        .cure("cut it into parts of at most {}", format_bytes(kMaxBytes));
  }
  const std::optional<std::string> substitute = with_older_characters(text);
  const OnigUChar* begin = onig_bytes(substitute ? substitute->data() : text.data());
  const OnigUChar* end = begin + text.size();
  const auto free_region = [](OnigRegion* region) { onig_region_free(region, 1); };
  const std::unique_ptr<OnigRegion, decltype(free_region)> region(onig_region_new());

  std::optional<size_t> last_end;
  for (size_t at = 0; at <= text.size();) {
    const int status =
        onig_search(regex, begin, end, begin + at, end, region.get(), ONIG_OPTION_NONE);
    if (status == ONIG_MISMATCH) return;
    if (status < 0) {
      throw error("the tokenizer's regular expression gave up at offset {}: {}", at,
                  onig_message(status, nullptr))
          .cure("shorten the longest run of like characters in the text");
    }
    const ByteRange match{static_cast<size_t>(region->beg[0]), static_cast<size_t>(region->end[0])};
    if (match.end == last_end) {
      // An empty match right behind another does not count.
      at += at < text.size() ? utf8::first(text.substr(at)).length : 1;
      continue;
    }
    on_match(match);
    last_end = at = match.end;
  }
}

}  // namespace

Pattern Pattern::literal(std::string text) {
  if (text.empty()) return regex("");
  return Pattern([target = std::move(text)](std::string_view subject, const MatchSink& on_match) {
    for (size_t at = subject.find(target); at != std::string_view::npos;
         at = subject.find(target, at + target.size())) {
      on_match({at, at + target.size()});
    }
  });
}

Pattern Pattern::regex(std::string_view source) {
  return Pattern([compiled = compile_regex(std::string(source), ONIG_SYNTAX_ONIGURUMA)](
                     std::string_view text, const MatchSink& on_match) {
    search_regex(compiled.get(), text, on_match);
  });
}

Pattern Pattern::python_regex(std::string_view source) {
  return Pattern([compiled = compile_regex(std::string(source), ONIG_SYNTAX_PYTHON)](
                     std::string_view text, const MatchSink& on_match) {
    try {
      search_regex(compiled.get(), text, on_match);
    } catch (const Error&) {
      throw error("the regular expression backtracks too much on a text of {}",
                  format_bytes(text.size()))
          .cure("avoid nested repetition, such as (a+)+");
    }
  });
}

bool Pattern::occurs_in(std::string_view text) const {
  bool is_found = false;
  find_(text, [&](ByteRange) { is_found = true; });
  return is_found;
}

Pattern Pattern::characters(bool (*test)(char32_t)) {
  return Pattern([test](std::string_view text, const MatchSink& on_match) {
    for (size_t at = 0; at < text.size();) {
      const utf8::Character character = utf8::first(text.substr(at));
      if (test(character.code)) on_match({at, at + character.length});
      at += character.length;
    }
  });
}

}  // namespace kbit::text
