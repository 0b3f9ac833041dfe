// The child process of `check_gpu`.
#include <csignal>

#include <nlohmann/json.hpp>
#include <sys/prctl.h>
#include <unistd.h>

#include "backend/conformance.h"
#include "backend/cuda/cuda_backend.h"
#include "base/error.h"
#include "base/json.h"
#include "doctor/model_check.h"
#include "kbit/gpu_check.h"
#include "runtime/gpu_check.h"

namespace kbit {

std::string run_gpu_check(int index) {
  // A kernel that hangs must not hold the card for ever, whatever signals the parent blocked.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  std::signal(SIGALRM, SIG_DFL);
  alarm(kGpuCheckSeconds);

  Json report = Json::array();
  try {
    cuda::CudaBackend gpu(index, 1);
    for (const auto& checks : {check_conformance(gpu, Effort::quick).checks, check_model(gpu)}) {
      for (const auto& [isa, kernel, ok, difference, limit] : checks) {
        report.push_back({{"isa", isa},
                          {"kernel", kernel},
                          {"ok", ok},
                          {"error", difference},
                          {"limit", limit}});
      }
    }
  } catch (const Error& failure) {
    // The cure depends on the parent's --device.
    throw Error(failure.cause());
  }
  return report.dump();
}

}  // namespace kbit
