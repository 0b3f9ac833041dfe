// Runs an optimizer on fixed gradients, for tests/parity/test_optimizers.py.
//
//   optimizer_driver NAME OPTIM_ARGS RATE WEIGHT_DECAY MAX_GRAD_NORM SIZE
//
// It reads SIZE floats for a parameter and as many for each gradient, and writes the parameter.
#include <cstdio>
#include <string>
#include <vector>

#include "backend/devices.h"
#include "train/optim/optimizer.h"

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const kbit::train::OptimizerConfig config({.optim = words.at(0),
                                             .optim_args = words.at(1),
                                             .learning_rate = std::stod(words.at(2)),
                                             .weight_decay = std::stod(words.at(3)),
                                             .max_grad_norm = std::stod(words.at(4))});
  std::vector<float> values(std::stoul(words.at(5)));
  const auto read = [&] {
    return std::fread(values.data(), sizeof(float), values.size(), stdin) == values.size();
  };
  if (!read()) return 1;

  const auto backend = kbit::open_device("cpu", 0);
  const auto gradient = std::make_shared<kbit::Tensor>(backend->upload(values));
  const kbit::NamedParameter parameter{"weight", {backend->upload(values), gradient}};
  kbit::train::Optimizer optimizer(*backend, config, {&parameter, 1}, {});
  for (int count = 1; read(); ++count) {
    backend->write(*gradient, values.data());
    optimizer.step(count, config.learning_rate, optimizer.gradient_norm());
  }
  backend->read(parameter.value.data, values.data());
  return std::fwrite(values.data(), sizeof(float), values.size(), stdout) == values.size() ? 0 : 1;
}
