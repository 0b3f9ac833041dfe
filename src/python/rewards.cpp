#include "python/rewards.h"

#include <algorithm>
#include <cmath>
#include <csignal>
#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <nanobind/stl/pair.h>
#include <unistd.h>

#include "base/error.h"

namespace kbit::python {
namespace {

RewardOutput call_reward_function(nb::handle function, const RewardBatch& batch, double timeout) {
  nb::list inputs;
  for (const RewardInput& input : batch.inputs) {
    // Detokenized text may end inside a UTF-8 character, so it is passed as bytes.
    const nb::bytes text(input.completion.data(), input.completion.size());
    inputs.append(
        nb::make_tuple(input.prompt_json, input.columns_json, text, input.completion_ids));
  }
  const nb::object result =
      function(inputs, nb::make_tuple(batch.global_step, batch.max_steps, batch.epoch), timeout);
  return {nb::cast<decltype(RewardOutput::rewards)>(result[0]),
          nb::cast<decltype(RewardOutput::metrics)>(result[1]),
          nb::cast<decltype(RewardOutput::extras)>(result[2])};
}

/// Sends `signal_number` to this thread after `seconds`, and then every second, until `job` ends.
/// Unlike a Python thread, the kernel's timer fires even while the job holds the GIL.
nb::object call_with_alarm(const nb::callable& job, double seconds, int signal_number) {
  sigevent event{};
  event.sigev_notify = SIGEV_THREAD_ID;
  event.sigev_signo = signal_number;
  event._sigev_un._tid = gettid();
  timer_t timer{};
  if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0) throw system_error("cannot set a timer");
  const auto remove = [](timer_t* created) { timer_delete(*created); };
  const std::unique_ptr<timer_t, decltype(remove)> at_end(&timer);
  const double delay = std::clamp(seconds, 1e-6, 1e9);
  const itimerspec times{
      {1, 0}, {static_cast<time_t>(delay), static_cast<long>(1e9 * std::fmod(delay, 1))}};
  timer_settime(timer, 0, &times, nullptr);
  return job();
}

}  // namespace

void add_reward_functions(MetricOptions& options, const nb::list& functions, Work& work) {
  for (const nb::handle function : functions) {
    const auto score = [function, &work,
                        timeout = options.reward_timeout](const RewardBatch& batch) {
      std::optional<RewardOutput> output;
      work.call_back([&] { output = call_reward_function(function, batch, timeout); });
      if (!output) throw Interrupted();
      return std::move(*output);
    };
    options.custom_functions.push_back(
        {nb::cast<std::string>(function.attr("name")), score,
         nb::cast<std::vector<std::string>>(function.attr("columns"))});
  }
}

void bind_rewards(nb::module_& module) {
  module.def("call_with_alarm", call_with_alarm);
}

}  // namespace kbit::python
