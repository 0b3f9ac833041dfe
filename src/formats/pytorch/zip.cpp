#include "formats/pytorch/zip.h"

#include <algorithm>
#include <cstdint>

#include "base/error.h"
#include "formats/byte_reader.h"

namespace kbit::pytorch {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDirectoryHeader = "PK\1\2";
constexpr std::string_view kEndRecord = "PK\5\6";
constexpr std::string_view kEndRecord64 = "PK\6\6";
constexpr std::string_view kEndLocator64 = "PK\6\7";

struct Directory {
  std::uint64_t entries = 0;
  std::uint64_t size = 0;
  std::uint64_t offset = 0;
};

struct DirectoryEntry {
  std::string_view name;
  std::uint64_t size = 0;
  std::uint64_t stored_size = 0;
  std::uint64_t header_offset = 0;
};

/// Returns a reader for the fields after the record's signature.
ByteReader record_at(std::string_view archive, std::uint64_t offset, std::string_view signature) {
  if (offset > archive.size() || !archive.substr(offset).starts_with(signature)) {
    throw error("its ZIP directory points to byte {}, where no header begins", offset);
  }
  return {archive.substr(offset + signature.size()), "a ZIP record"};
}

// The end record is followed only by a comment, whose length is its last field.
size_t find_end_record(std::string_view archive) {
  constexpr size_t kRecordBytes = 22;
  const size_t farthest = std::min<size_t>(archive.size(), kRecordBytes + UINT16_MAX);
  for (size_t back = kRecordBytes; back <= farthest; ++back) {
    const size_t offset = archive.size() - back;
    if (archive.substr(offset).starts_with(kEndRecord) &&
        record_at(archive, offset, kEndRecord).skip(16).read<std::uint16_t>() ==
            back - kRecordBytes) {
      return offset;
    }
  }
  throw error("it is cut short: its {} bytes do not end with a ZIP directory", archive.size());
}

Directory find_directory(std::string_view archive) {
  constexpr size_t kLocatorBytes = 20;
  const size_t end = find_end_record(archive);
  if (end >= kLocatorBytes && archive.substr(end - kLocatorBytes).starts_with(kEndLocator64)) {
    ByteReader locator = record_at(archive, end - kLocatorBytes, kEndLocator64);
    ByteReader record = record_at(archive, locator.skip(4).read<std::uint64_t>(), kEndRecord64);
    record.skip(28);  // Its length, two versions, and three fields about disks.
    return {.entries = record.read<std::uint64_t>(),
            .size = record.read<std::uint64_t>(),
            .offset = record.read<std::uint64_t>()};
  }
  ByteReader record = record_at(archive, end, kEndRecord);
  record.skip(6);  // Three fields about disks.
  return {.entries = record.read<std::uint16_t>(),
          .size = record.read<std::uint32_t>(),
          .offset = record.read<std::uint32_t>()};
}

// ZIP64's extra field holds only the values that did not fit into 32 bits.
void read_wide_values(ByteReader extra, DirectoryEntry& entry) {
  constexpr std::uint16_t kZip64Tag = 1;
  while (extra.rest().size() >= 4) {
    const auto tag = extra.read<std::uint16_t>();
    ByteReader field(extra.take(extra.read<std::uint16_t>()), "a ZIP64 field");
    if (tag != kZip64Tag) continue;
    for (std::uint64_t* value : {&entry.size, &entry.stored_size, &entry.header_offset}) {
      if (*value == UINT32_MAX) *value = field.read<std::uint64_t>();
    }
    return;
  }
}

DirectoryEntry next_entry(ByteReader& directory) {
  if (directory.take(4) != kDirectoryHeader) throw error("its ZIP directory is damaged");
  DirectoryEntry entry;
  const bool encrypted = (directory.skip(4).read<std::uint16_t>() & 1) != 0;
  const bool compressed = directory.read<std::uint16_t>() != 0;
  directory.skip(8);  // Time, date and checksum.
  entry.stored_size = directory.read<std::uint32_t>();
  entry.size = directory.read<std::uint32_t>();
  const auto name_bytes = directory.read<std::uint16_t>();
  const auto extra_bytes = directory.read<std::uint16_t>();
  const auto comment_bytes = directory.read<std::uint16_t>();
  directory.skip(8);  // Disk and attributes.
  entry.header_offset = directory.read<std::uint32_t>();
  entry.name = directory.take(name_bytes);
  read_wide_values({directory.take(extra_bytes), "a ZIP extra field"}, entry);
  directory.skip(comment_bytes);

  if (encrypted || compressed) {
    throw error("its entry '{:.200}' is {}, unlike those that torch.save writes", entry.name,
                encrypted ? "encrypted" : "compressed")
        .cure("use the original file, or unpack this one and pack it again with `zip -0`");
  }
  if (entry.size != entry.stored_size) {
    throw error("its entry '{:.200}' has two sizes, {} and {}", entry.name, entry.size,
                entry.stored_size);
  }
  return entry;
}

// The local header has an extra field of its own, which PyTorch pads to align the content.
std::string_view content_of(const DirectoryEntry& entry, std::string_view archive) {
  ByteReader header = record_at(archive, entry.header_offset, kLocalHeader);
  const auto name_bytes = header.skip(22).read<std::uint16_t>();
  const auto extra_bytes = header.read<std::uint16_t>();
  if (header.take(name_bytes) != entry.name) {
    throw error("its entry '{:.200}' points to the content of another", entry.name);
  }
  return header.skip(extra_bytes).take(entry.size);
}

}  // namespace

ZipEntries read_zip(std::string_view archive) {
  const Directory place = find_directory(archive);
  ByteReader whole(archive, "the ZIP directory");
  ByteReader directory(whole.skip(place.offset).take(place.size), "the ZIP directory");
  ZipEntries entries;
  for (std::uint64_t i = 0; i < place.entries; ++i) {
    const DirectoryEntry entry = next_entry(directory);
    if (!entries.emplace(entry.name, content_of(entry, archive.substr(0, place.offset))).second) {
      throw error("it has two entries named '{:.200}'", entry.name);
    }
  }
  return entries;
}

}  // namespace kbit::pytorch
