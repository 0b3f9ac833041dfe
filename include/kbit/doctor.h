#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kbit {

/// Something that kbit chose by itself, and why.
template <class T>
struct Choice {
  T value{};
  std::string reason;
};

struct KernelCheck {
  std::string isa;
  std::string kernel;
  bool ok = false;
  /// The largest difference from the reference back end, and the tolerance.
  double error = 0;
  double limit = 0;
};

struct Diagnosis {
  std::string cpu;
  Choice<std::string> device;
  Choice<std::string> isa;
  /// Every instruction set that this CPU can run, the best first.
  std::vector<std::string> isas;
  Choice<int> threads;
  Choice<std::uint64_t> memory_bytes;
  /// The folder that hub models are kept in.
  Choice<std::string> cache;
  /// The MPI library that connects ranks, or "none".
  Choice<std::string> mpi;
  std::vector<KernelCheck> checks;
  bool ok = false;
};

/// Reports what kbit would use on this machine, and checks its kernels against the reference.
Diagnosis diagnose();

}  // namespace kbit
