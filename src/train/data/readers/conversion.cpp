#include "train/data/readers/conversion.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"
#include "base/os/installation.h"
#include "base/os/process.h"

namespace kbit::train {
namespace {

fs::path converter_path() {
  return installation_folder() / "_convert.py";
}

}  // namespace

bool can_convert() {
  return python_path() && fs::exists(converter_path());
}

std::string convert_rows(const std::string& source, const std::string& config,
                         const std::vector<std::string>& splits, const Descriptor& rows) {
  std::vector<std::string> words{python_path().value_or(""), "-P", converter_path(), source,
                                 config};
  words.insert(words.end(), splits.begin(), splits.end());
  log::status(fmt::format("reading {}", source));
  const Descriptor messages(memfd_create("converter", MFD_CLOEXEC));
  const int status = wait_for(
      spawn(words, {Descriptor::open("/dev/null", O_RDONLY).get(), rows.get(), messages.get()},
            "install the Python package again"));
  log::status("");

  // The converter's last line is the outcome. Earlier lines come from its libraries.
  lseek(messages.get(), 0, SEEK_SET);
  std::string outcome = messages.read_all("the converter's messages");
  if (outcome.ends_with('\n')) outcome.pop_back();
  outcome.erase(0, outcome.rfind('\n') + 1);
  if (status == 0) return outcome;
  throw error("cannot read {}: {}", source,
              outcome.empty() ? fmt::format("Python ended with status {}", status) : outcome);
}

}  // namespace kbit::train
