#include "dist/mpi/module.h"

#include <array>
#include <cstring>
#include <filesystem>
#include <stdexcept>
#include <vector>

#include <dlfcn.h>
#include <mpi.h>
#include <unistd.h>

namespace kbit {
namespace {

void require(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error(text.data());
}

Mpi::Place place_in(MPI_Comm ranks) {
  Mpi::Place place;
  require(MPI_Comm_rank(ranks, &place.index));
  require(MPI_Comm_size(ranks, &place.count));
  return place;
}

class Library final : public Mpi {
 public:
  std::string version() const override {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
    int length = 0;
    require(MPI_Get_library_version(text.data(), &length));
    return {text.data(), std::strcspn(text.data(), ",\n")};
  }

  std::string open_mpi_launcher() const override {
#ifdef OPEN_MPI
    // LD_LIBRARY_PATH may select another Open MPI than the build's, which needs its own mpirun.
    Dl_info library{};
    if (dladdr(dlsym(RTLD_DEFAULT, "ompi_mpi_comm_world"), &library) == 0) return KBIT_MPI_LAUNCHER;
    const std::filesystem::path own =
        std::filesystem::path(library.dli_fname).parent_path().parent_path() / "bin/mpirun";
    return access(own.c_str(), X_OK) == 0 ? own.string() : KBIT_MPI_LAUNCHER;
#else
    return {};
#endif
  }

  Place start() override {
    int provided = 0;
    require(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
    if (provided < MPI_THREAD_SERIALIZED)
      throw std::runtime_error("it was built without MPI_THREAD_SERIALIZED");
    require(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    return place_in(MPI_COMM_WORLD);
  }

  void finish() override { MPI_Finalize(); }

  Place place_on_host(int key) override {
    MPI_Comm host = MPI_COMM_NULL;
    MPI_Comm alike = MPI_COMM_NULL;
    require(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
    require(MPI_Comm_split(host, key, 0, &alike));
    const Place place = place_in(alike);
    require(MPI_Comm_free(&alike));
    require(MPI_Comm_free(&host));
    return place;
  }

  Request send(int peer, int tag, const void* data, int bytes) override {
    const Request slot = take_slot();
    require(MPI_Isend(data, bytes, MPI_BYTE, peer, tag, MPI_COMM_WORLD, &requests_[slot]));
    return slot;
  }

  Request receive(int peer, int tag, void* data, int bytes) override {
    const Request slot = take_slot();
    require(MPI_Irecv(data, bytes, MPI_BYTE, peer, tag, MPI_COMM_WORLD, &requests_[slot]));
    return slot;
  }

  bool is_done(Request request) override {
    int done = 0;
    require(MPI_Test(&requests_[request], &done, MPI_STATUS_IGNORE));
    if (done != 0) free_slots_.push_back(request);
    return done != 0;
  }

 private:
  Request take_slot() {
    if (free_slots_.empty()) {
      requests_.push_back(MPI_REQUEST_NULL);
      return requests_.size() - 1;
    }
    const Request slot = free_slots_.back();
    free_slots_.pop_back();
    return slot;
  }

  std::vector<MPI_Request> requests_;
  std::vector<Request> free_slots_;
};

}  // namespace
}  // namespace kbit

kbit::Mpi* kbit_mpi() {
  static kbit::Library library;
  return &library;
}
