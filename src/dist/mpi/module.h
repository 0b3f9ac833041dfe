// All that kbit needs of MPI. Only the module behind it sees MPI's header, so building that against
// a cluster's own library is enough to run there.
#pragma once

#include <cstdint>
#include <string>

namespace kbit {

/// Any thread may call these methods, but only one at a time. They throw std::runtime_error.
class Mpi {
 public:
  using Request = std::uint64_t;
  struct Place {
    int index = 0;
    int count = 1;
  };

  virtual ~Mpi() = default;

  // The next two methods work before `start`.
  virtual std::string version() const = 0;
  /// The path of Open MPI's mpirun. Empty for another MPI.
  virtual std::string open_mpi_launcher() const = 0;

  /// Initializes MPI, and returns the world rank and size once all ranks have done so.
  virtual Place start() = 0;
  virtual void finish() = 0;
  /// A collective that returns the rank and size among this host's processes with the same `key`,
  /// which must not be negative.
  virtual Place place_on_host(int key) = 0;

  virtual Request send(int peer, int tag, const void* data, int bytes) = 0;
  virtual Request receive(int peer, int tag, void* data, int bytes) = 0;
  /// Tests a request, and makes progress on all transfers. Do not test a finished request again.
  virtual bool is_done(Request request) = 0;
};

}  // namespace kbit

extern "C" [[gnu::visibility("default")]] kbit::Mpi* kbit_mpi();
