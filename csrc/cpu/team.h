// Threads. Tasks write to separate places, so no result depends on how many threads there are.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include <vector>

#include "../buffers.h"
#include "simd.h"

namespace ctfast::CTFAST_VARIANT {

// Denormal numbers are slow, and softmax makes many. This thread treats them as 0 while in scope.
// A new thread inherits that for life, and OpenMP's threads are PyTorch's too. So it is turned off
// around a parallel region, which may start some.
class FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved_ = __builtin_ia32_stmxcsr();

 public:
  explicit FlushDenormals(bool on = true) {
    __builtin_ia32_ldmxcsr(on ? saved_ | 0x8040 : saved_ & ~0x8040u);
  }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved_); }
#elif defined(__aarch64__)
  std::uint64_t saved_;

 public:
  explicit FlushDenormals(bool on = true) {
    constexpr std::uint64_t kFlush = 1 << 24;
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(on ? saved_ | kFlush : saved_ & ~kFlush));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#else
 public:
  explicit FlushDenormals(bool = true) {}
#endif
};

// One Parts(arena, sizes...) for each of `count` workers.
template <class Parts>
class Scratch {
 public:
  template <class... Sizes>
  explicit Scratch(int count, const Sizes&... sizes)
      : buffer_(count * floats_for<Parts>(sizes...)) {
    Arena arena{buffer_.data()};
    parts_.reserve(count);
    for (int i = 0; i < count; ++i) parts_.emplace_back(arena, sizes...);
  }

  Parts& operator[](int worker) { return parts_[worker]; }

 private:
  Buffer buffer_;
  std::vector<Parts> parts_;
};

// Workers numbered from `first`. A worker's number selects its scratch memory.
struct Team {
  int size, first = 0;

  // Calls task(i, worker) for every i below `count`. Tasks must not throw.
  template <class Task>
  void each(Index count, Task task) const {
#ifdef _OPENMP
    if (size > 1 && count > 1) {
      [[maybe_unused]] const FlushDenormals inherited(false);
#pragma omp parallel num_threads(size)
      {
        [[maybe_unused]] const FlushDenormals flush;
#pragma omp for schedule(dynamic) nowait
        for (Index i = 0; i < count; ++i) task(i, first + omp_get_thread_num());
      }
      return;
    }
#endif
    for (Index i = 0; i < count; ++i) task(i, first);
  }

  // The same, where task(i, worker) returns what is left to do. Those parts are called one at a
  // time and in order, so they may add to the same sums.
  template <class Task>
  void each_in_turn(Index count, Task task) const {
#ifdef _OPENMP
    if (size > 1 && count > 1) {
      [[maybe_unused]] const FlushDenormals inherited(false);
#pragma omp parallel num_threads(size)
      {
        [[maybe_unused]] const FlushDenormals flush;
#pragma omp for schedule(dynamic) ordered nowait
        for (Index i = 0; i < count; ++i) {
          auto finish = task(i, first + omp_get_thread_num());
#pragma omp ordered
          finish();
        }
      }
      return;
    }
#endif
    for (Index i = 0; i < count; ++i) task(i, first)();
  }
};

// Shares out the threads: one to each job or, where few long jobs would leave them idle,
// all of them to one job after another.
struct Schedule {
  Schedule(Index jobs, Index steps, int threads) : jobs(jobs), threads(threads) {
    // Below 256 steps, waking a team costs more than it saves. Within a job only attention uses
    // more threads than there are streams, so a team is taken to be worth 4/5 of at most 4 threads
    // for each 1,024 steps.
    const Index rounds = round_up(jobs, threads) / threads;
    together = steps >= 256 &&
               5 * jobs < 4 * rounds * std::min<Index>(threads, std::max<Index>(4, steps / 256));
  }

  // How many jobs run at once.
  int slots() const { return together ? 1 : threads; }

  // Calls job(i, slot, team) for every job.
  template <class Job>
  void run(Job job) const {
    [[maybe_unused]] const FlushDenormals flush;
    Team{slots()}.each(
        jobs, [&](Index i, int slot) { job(i, slot, together ? Team{threads} : Team{1, slot}); });
  }

  Index jobs;
  int threads;
  bool together;
};

}  // namespace ctfast::CTFAST_VARIANT
