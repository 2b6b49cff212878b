// A kernel of either device, and a list of launches that runs in one call from Python.
#pragma once

#include "arguments.h"
#include "launch.h"
#include "operations.h"

namespace heterps::cpu {

// The most that CUDA allows for a kernel's parameters.
constexpr size_t kMostArgumentBytes = 4096;

struct Kernel {
  std::shared_ptr<Layout> layout;
  // A CPU's.
  void (*operation)(const Context&, const void*) = nullptr;
  int dim = 0;
  // A GPU's. A grid of up to `early_blocks` may begin before the stream's last kernel has ended.
  std::shared_ptr<KernelLauncher> launcher;
  u64 function = 0;
  u32 early_blocks = 0;

  // `queue` is a GPU's stream, or a CPU's number of threads. Returns a CUresult.
  int run(u64 queue, u32 blocks, const i64* words) const {
    if (!launcher) return operation({std::max((int)queue, 1), dim}, words), 0;
    return launcher->launch(function, blocks, queue, blocks <= early_blocks, words, layout->bytes);
  }
};

// One kernel with its arguments filled in, but for the patches.
struct Launch {
  std::shared_ptr<Kernel> kernel;
  u32 blocks;
  std::vector<i64> words;
  std::vector<Patch> patches;

  Launch(std::shared_ptr<Kernel> chosen, u32 grid, py::handle arguments, bool takes_symbols)
      : kernel(std::move(chosen)), blocks(grid), words(ceil_div(kernel->layout->bytes, sizeof(i64))) {
    kernel->layout->fill((char*)words.data(), 0, arguments, takes_symbols ? &patches : nullptr);
  }
};

// It does not change as it runs, so several threads may run it at once.
struct Program {
  // The parameter that is the address of a word. A CPU's operation sets it to end the run early.
  static constexpr i64 kStop = -1;

  std::vector<Launch> launches;
  size_t parameter_count = 0;

  void add(std::shared_ptr<Kernel> kernel, u32 blocks, py::handle arguments) {
    const Launch& launch = launches.emplace_back(std::move(kernel), blocks, arguments, true);
    for (const Patch& patch : launch.patches) {
      parameter_count = std::max<size_t>(parameter_count, patch.parameter + 1);
    }
  }

  // Returns a CUresult, or kStop.
  int run(u64 queue, const i64* parameters) const {
    i64 stop = 0, words[kMostArgumentBytes / sizeof(i64)];
    for (const Launch& launch : launches) {
      std::copy(launch.words.begin(), launch.words.end(), words);
      for (const Patch& patch : launch.patches) {
        const i64 base = patch.parameter == kStop ? (i64)&stop : parameters[patch.parameter];
        words[patch.at / sizeof(i64)] = base + patch.offset;
      }
      if (const int error = launch.kernel->run(queue, launch.blocks, words)) return error;
      if (stop) return kStop;
    }
    return 0;
  }
};

}  // namespace heterps::cpu
