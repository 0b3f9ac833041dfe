// Makes a kernel of a function, whose parameters are the kernel's arguments and, if it has any, the
// block's shared memory.
#pragma once

#include <type_traits>
#include <typeinfo>

#include <ptx.h>

#include "backend/cuda/kernels/table.h"
#include "backend/cuda/rows.h"

namespace kbit::cuda {

template <class Function>
struct Signature;

template <class A>
struct Signature<void (*)(const A&)> {
  using Arguments = A;
  using Shared = void;
  static constexpr int kSharedBytes = 0;
};

template <class A, class S>
struct Signature<void (*)(const A&, S&)> {
  using Arguments = A;
  using Shared = S;
  static constexpr int kSharedBytes = sizeof(S);
};

/// A kernel that starts early calls wait_for_previous_kernel itself.
template <class Arguments>
concept StartsEarly = Arguments::kStartsEarly;

template <class Function, Function Body, int Threads, int MinBlocks>
struct Program : Signature<Function> {
  using typename Signature<Function>::Arguments;
  using typename Signature<Function>::Shared;
  static constexpr int kThreads = Threads;
  static constexpr int kMinBlocks = MinBlocks;

  KBIT_DEVICE static void run(const Arguments& arguments, [[maybe_unused]] void* shared) {
    allow_next_kernel();
    if constexpr (!StartsEarly<Arguments>) wait_for_previous_kernel();
    if constexpr (std::is_void_v<Shared>) {
      Body(arguments);
    } else {
      Body(arguments, *static_cast<Shared*>(shared));
    }
  }
};

/// `MinBlocks` thread blocks should fit a multiprocessor together, which limits their registers.
template <auto Body, int Threads = kBlockThreads, int MinBlocks = 1>
void add_kernel(KernelTable& table, int variant = 0) {
  using P = Program<decltype(Body), Body, Threads, MinBlocks>;
  table.push_back({typeid(typename P::Arguments).name(), variant, kernel_address<P>(), Threads,
                   P::kSharedBytes});
}

}  // namespace kbit::cuda
