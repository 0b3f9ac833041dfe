#include "train/inference/resumable_output.h"

#include <span>
#include <vector>

#include <fcntl.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include "base/error.h"

namespace kbit::train {
namespace {

bool is_filled_file(const fs::path& path) {
  std::error_code absent;
  return fs::file_size(path, absent) > 0 && !absent;
}

bool is_resume_record(const fs::path& path) {
  if (!is_filled_file(path)) return false;
  const Json record = Json::parse(read_file(path), nullptr, /*allow_exceptions=*/false);
  return record.contains("seed") && record["seed"].is_number_unsigned() &&
         record.contains("settings") && record["settings"].is_object();
}

}  // namespace

ResumableOutput::ResumableOutput(const fs::path& path, bool overwrite, const Inputs& inputs)
    : path_(path),
      record_path_(path.string() + ".resume"),
      resumes_(!overwrite && is_filled_file(path) && is_resume_record(record_path_)),
      lock_(path, overwrite || resumes_, inputs) {
  // This refuses an unrelated file that has the record's name.
  const OutputFile record(record_path_, overwrite || is_resume_record(record_path_), inputs);
}

std::uint64_t ResumableOutput::begin(const Json& settings, std::uint64_t seed) {
  if (!resumes_) {
    lock_.check_target();
    // The old rows go first, so that they are never found beside the new settings.
    file_ = Descriptor(::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    if (file_.get() < 0) throw system_error("cannot write {}", path_.string());
    write_json_file(record_path_, {{"seed", seed}, {"settings", settings}});
    return seed;
  }
  const Json record = read_json_object(record_path_);
  std::vector<std::string> changed;
  for (const auto& [name, value] : settings.items()) {
    if (record["settings"].value(name, Json()) != value) changed.push_back(name);
  }
  if (!changed.empty()) {
    throw error("{} is from a run that differs in: {}", path_.string(), fmt::join(changed, ", "))
        .cure("repeat that run's command to resume it, choose another name, or add --overwrite");
  }
  file_ = Descriptor::open(path_, O_WRONLY | O_APPEND);
  earlier_.open(path_, std::ios::binary);
  if (!earlier_) throw system_error("cannot read {}", path_.string());
  return record["seed"].get<std::uint64_t>();
}

std::optional<std::string> ResumableOutput::earlier_line(std::string_view start) {
  if (!earlier_.is_open()) return {};
  std::string line;
  std::getline(earlier_, line);
  if (earlier_.bad()) throw system_error("cannot read {}", path_.string());
  if (!earlier_.eof()) {
    if (!line.starts_with(start) || !line.ends_with('}')) throw foreign_line();
    ++earlier_lines_;
    earlier_bytes_ += line.size() + 1;
    return line;
  }
  // After a power failure, a file may end in zeros.
  const std::string_view written = std::string_view(line).substr(0, line.find('\0'));
  if (!written.starts_with(start) && !start.starts_with(written)) throw foreign_line();
  earlier_.close();
  if (ftruncate(file_.get(), static_cast<off_t>(earlier_bytes_)) != 0)
    throw system_error("cannot write {}", path_.string());
  return {};
}

void ResumableOutput::append(std::string_view lines) {
  file_.write_all(std::as_bytes(std::span(lines)), path_.string());
}

void ResumableOutput::finish() {
  if (earlier_.is_open() && earlier_.peek() != std::ifstream::traits_type::eof())
    throw foreign_line();
  if (fsync(file_.get()) != 0) throw system_error("cannot write {}", path_.string());
}

Error ResumableOutput::foreign_line() const {
  return error("line {} of {} does not belong to the data", earlier_lines_ + 1, path_.string())
      .cure("choose another name, or add --overwrite");
}

}  // namespace kbit::train
