#include "train/data/readers/text_source.h"

#include <algorithm>
#include <array>
#include <utility>

#include <iconv.h>
#include <zlib.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace kbit::train {
namespace {

using std::string_view_literals::operator""sv;

bool is_beyond_ascii(char c) {
  return static_cast<unsigned char>(c) >= 0x80;
}

void refuse_other_formats(const std::string& name, std::string_view start) {
  struct Format {
    std::string_view signature;
    std::string_view name;
    std::string_view cure;
  };
  const std::string unpack(
      spell_options("unpack it, or pipe it to --data -; gzip is read as it is"));
  constexpr std::string_view kExport = "save the sheet as CSV, or unpack the archive";
  const std::array<Format, 9> formats{{
      {"PAR1", "Parquet", kCureForOtherSources},
      {"ARROW1", "Arrow", kCureForOtherSources},
      {"\xFF\xFF\xFF\xFF", "Arrow", kCureForOtherSources},
      {"PK\x03\x04", "a spreadsheet or a ZIP archive", kExport},
      {"\xD0\xCF\x11\xE0", "an Office document", kExport},
      {"\x28\xB5\x2F\xFD", "compressed with zstd", unpack},
      {"\xFD\x37zXZ", "compressed with xz", unpack},
      {"BZh91AY", "compressed with bzip2", unpack},
      {"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull`"},
  }};
  for (const Format& format : formats) {
    if (start.starts_with(format.signature))
      throw error("{} is {}", name, format.name).cure("{}", format.cure);
  }
}

/// Returns the encoding that a byte-order mark names, or an empty string.
std::string encoding_by_mark(std::string_view start) {
  if (start.starts_with("\xEF\xBB\xBF")) return "UTF-8";
  if (start.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (start.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  if (start.starts_with("\xFF\xFE")) return "UTF-16LE";
  if (start.starts_with("\xFE\xFF")) return "UTF-16BE";
  return {};
}

/// The test by which CompatVersion::v1 took a file for UTF-8.
bool is_mostly_utf8(std::string_view bytes) {
  std::int64_t lead = 0;
  for (size_t at = 0; at < bytes.size();) {
    const utf8::Character next = utf8::first(bytes.substr(at));
    if (is_beyond_ascii(bytes[at]))
      lead += next.status == utf8::Character::Status::invalid ? -1 : 1;
    at += next.length;
  }
  return lead >= 0;
}

}  // namespace

TextSource::TextSource(const DataFile& file, const std::string& encoding, CompatVersion compat)
    : name_(file.name()), file_(gzdopen(file.open(), "rb"), gzclose) {
  // The first version guessed the encoding from a whole chunk, so its size must stay.
  if (compat == CompatVersion::v1) chunk_bytes_ = 1 << 20;
  std::string bytes = read_bytes();
  refuse_other_formats(name_, bytes);
  const std::string marked = encoding_by_mark(bytes);
  const bool obeys_mark = !marked.empty() && (compat != CompatVersion::v1 || encoding.empty());
  encoding_ = obeys_mark ? marked : encoding;
  const bool is_named = !encoding_.empty();
  if (!is_named) encoding_ = "UTF-8";
  const bool is_utf8 = ascii_lower(encoding_) == "utf-8";
  if (is_utf8 && std::ranges::count(bytes.substr(0, 512), '\0') > 2) {
    throw error("{} is not text in UTF-8: line 1 or one soon after has zero bytes", name_)
        .cure(
            "give JSON Lines, JSON, CSV, TSV or plain text; for UTF-16 without a byte-order mark, "
            "add --data-encoding 'utf-16le' or 'utf-16be'");
  }
  iconv_t converter = iconv_open("UTF-8", encoding_.c_str());
  if (converter == reinterpret_cast<iconv_t>(-1)) {
    throw error("the encoding '{}' of {} is unknown", encoding_, name_)
        .cure("give --data-encoding one that `iconv -l` lists");
  }
  converter_ = {converter, iconv_close};
  may_pass_unchecked_ = compat == CompatVersion::v1 && !is_named;
  if (compat == CompatVersion::v1 && is_named && is_utf8) converter_.reset();
  append(std::move(bytes));
  while (peek(3) == "\xEF\xBB\xBF") skip(3);
}

std::string TextSource::read_bytes() {
  check_interrupt();
  std::string bytes(chunk_bytes_, 0);
  const int count = gzread(file_.get(), bytes.data(), bytes.size());
  int status = Z_OK;
  const std::string_view message = gzerror(file_.get(), &status);
  if (count < 0 || status != Z_OK) {
    throw error("cannot read {}: {}", name_, message.substr(message.rfind(':') + 2))
        .cure("fetch it again, if it was cut short or damaged");
  }
  has_ended_ = std::cmp_less(count, bytes.size());
  bytes.resize(count);
  return bytes;
}

void TextSource::append(std::string bytes) {
  if (may_pass_unchecked_ && std::ranges::any_of(bytes, is_beyond_ascii)) {
    may_pass_unchecked_ = false;
    if (is_mostly_utf8(bytes)) converter_.reset();
  }
  if (!converter_) return append_text(bytes);
  bytes.insert(0, unconverted_);
  std::string text(4 * bytes.size(), 0);
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  const bool failed = iconv(converter_.get(), &in, &in_left, &out, &out_left) == size_t(-1) &&
                      (errno != EINVAL || has_ended_);
  append_text({text.data(), out});
  if (failed) {
    throw error("{} is not valid {} at line {}", name_, encoding_,
                line_ + std::ranges::count(text_, '\n'))
        .cure(
            "save it as UTF-8, or name its encoding with --data-encoding, such as windows-1252, "
            "iso-8859-2 or gb18030");
  }
  unconverted_.assign(in, in_left);
}

void TextSource::append_text(std::string_view text) {
  text_.erase(0, std::exchange(offset_, 0));
  for (size_t at = 0; at < text.size();) {
    if (std::exchange(ended_in_return_, false) && text[at] == '\n') ++at;
    const size_t end = std::min(text.find('\r', at), text.size());
    text_.append(text, at, end - at);
    ended_in_return_ = end < text.size();
    if (ended_in_return_) text_ += '\n';
    at = end + 1;
  }
}

std::string_view TextSource::peek(size_t bytes) {
  while (text_.size() - offset_ < bytes && !has_ended_) append(read_bytes());
  return std::string_view(text_).substr(offset_, bytes);
}

void TextSource::skip(size_t bytes) {
  const std::string_view text = peek(bytes);
  line_ += std::ranges::count(text, '\n');
  offset_ += text.size();
}

void TextSource::skip_space() {
  while (!peek(1).empty() && trim(peek(1)).empty()) skip(1);
}

std::string_view TextSource::take(const FindEnd& find_end) {
  for (size_t wanted = 1 << 14;; wanted = std::min(4 * wanted, kMaxRowBytes + 1)) {
    const std::string_view text = peek(wanted);
    const bool is_all = text.size() < wanted;
    const size_t end = find_end(text, is_all);
    if (end != std::string_view::npos || is_all) {
      const std::string_view row = text.substr(0, end);
      skip(row.size());
      return row;
    }
    if (wanted > kMaxRowBytes) {
      throw error("the row at line {} of {} is longer than the limit of {}", line_, name_,
                  format_bytes(kMaxRowBytes))
          .cure(
              "split it, or close the quote or bracket that it opens; if it is a whole table, save "
              "that with a row on each line");
    }
  }
}

std::string_view TextSource::take_through(std::string_view separator) {
  return take([&](std::string_view text, bool) {
    const size_t at = text.find(separator);
    return at == std::string_view::npos ? at : at + separator.size();
  });
}

}  // namespace kbit::train
