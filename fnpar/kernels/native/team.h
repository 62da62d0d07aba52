// Runs numbered tasks on the calling thread and on whichever threads of a pool come to help.
#pragma once

#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

namespace fnpar {

struct Pool {
  int workers = 1;  // the most threads that should compute at once, over all calls in the process
  std::function<void(std::function<void()>)> schedule;
};

// The caller may itself be a thread of the pool, and the pool may be busy for ever. So the caller
// takes tasks too, and only ever waits for a task that some running thread has already taken.
class Team : public std::enable_shared_from_this<Team> {
 public:
  // `worker` is below the `workers` given to `Run`, and no two threads share one. Must not throw.
  using Task = std::function<void(int64_t index, int worker)>;

  // Tasks start in order. Returns when all have ended; helpers that arrive later find none.
  void Run(const Pool& pool, int workers, int64_t count, Task task) {
    task_ = std::move(task);
    count_ = count;
    const int idle = pool.workers - ++computing_;
    try {
      for (int worker = 1; worker < workers && worker <= idle; ++worker) {
        pool.schedule([team = shared_from_this(), worker, limit = pool.workers] {
          ++computing_;
          team->Work(worker, limit);
          --computing_;
        });
      }
    } catch (const std::bad_alloc&) {
      // The work gets done with the helpers that there are.
    }
    Work(0, INT32_MAX);
    --computing_;
    Await([&] { return ended_ == count_; });
  }

  // Waits for something that an earlier task makes true, through an atomic, before it ends.
  template <typename Condition>
  void Await(Condition condition) {
    for (int spin = 0; spin < kSpins; ++spin) {
      if (condition()) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, condition);
    --sleepers_;
  }

 private:
  static constexpr int kSpins = 100000;  // about as long as a task

  // A helper leaves once other calls, those of the other devices, fill the processors.
  void Work(int worker, int limit) {
    // XLA's threads differ in whether they flush subnormals, and processors in how.
    std::fenv_t theirs;
    std::fegetenv(&theirs);
    std::fesetenv(FE_DFL_ENV);
    for (int64_t index; computing_ <= limit && (index = next_++) < count_;) {
      task_(index, worker);
      ++ended_;
      if (sleepers_) {
        std::lock_guard lock(mutex_);
        wake_.notify_all();
      }
    }
    std::fesetenv(&theirs);
  }

  static inline std::atomic<int> computing_{0};
  Task task_;
  int64_t count_ = 0;
  alignas(64) std::atomic<int64_t> next_{0}, ended_{0};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace fnpar
