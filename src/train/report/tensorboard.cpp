// An event file is a sequence of TFRecords, each an Event message in protobuf's wire format.
#include "train/report/tensorboard.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdint>
#include <string_view>
#include <vector>

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"
#include "train/report/log_entry.h"

namespace kbit::train {
namespace {

constexpr std::string_view kEventPrefix = "events.out.tfevents.";

template <class Number>
std::string little_endian(Number value) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

enum WireType { wire_varint = 0, wire_double = 1, wire_bytes = 2, wire_float = 5 };

std::string field(int number, WireType type, const std::string& value) {
  return varint(number << 3 | type) + (type == wire_bytes ? varint(value.size()) : "") + value;
}

/// Returns TFRecord's masked CRC-32C.
std::string masked_checksum(std::string_view bytes) {
  std::uint32_t sum = ~0U;
  for (const unsigned char byte : bytes) {
    sum ^= byte;
    for (int bit = 0; bit < 8; ++bit) sum = (sum >> 1) ^ ((sum & 1) != 0 ? 0x82F63B78 : 0);
  }
  return little_endian(std::rotr(~sum, 15) + 0xA282EAD8);
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

bool writes_events(const TrackingOptions& options) {
  return std::ranges::count(options.report_to, "tensorboard") > 0;
}

EventFile::EventFile(const fs::path& output_folder) {
  const fs::path folder = output_folder / kEventFolder;
  fs::create_directories(folder);
  // One process can start several runs in a second.
  for (auto time = static_cast<std::int64_t>(wall_time()); path_.empty() || fs::exists(path_);
       ++time)
    path_ = folder / fmt::format("{}{}.{}.kbit", kEventPrefix, time, getpid());
  write_file(path_, "");
  file_ = Descriptor::open(path_, O_WRONLY | O_APPEND);
  write_event(field(3, wire_bytes, "brain.Event:2"));
}

std::vector<fs::path> EventFile::all_in(const fs::path& output_folder) {
  std::error_code absent;
  std::vector<fs::path> files(fs::directory_iterator(output_folder / kEventFolder, absent), {});
  std::erase_if(files, [](const fs::path& file) {
    return !file.filename().string().starts_with(kEventPrefix) || file.extension() != ".kbit";
  });
  return files;
}

void EventFile::add(const LogEntry& entry) const {
  std::string summary;
  for (const auto& [tag, value] : tagged_values(entry)) {
    summary += field(
        1, wire_bytes,
        field(1, wire_bytes, tag) + field(2, wire_float, little_endian(static_cast<float>(value))));
  }
  write_event(field(2, wire_varint, varint(entry.step)) + field(5, wire_bytes, summary));
}

void EventFile::write_event(const std::string& fields) const {
  const std::string event = field(1, wire_double, little_endian(wall_time())) + fields;
  const std::string length = little_endian(std::uint64_t{event.size()});
  const std::string record = length + masked_checksum(length) + event + masked_checksum(event);
  file_.write_all(std::as_bytes(std::span(record)), path_);
}

}  // namespace kbit::train
