// Runs tasks on the host's OpenMP team. Borrowing it, instead of linking a runtime of our own,
// avoids two pools of spinning threads competing for the same cores.
#include <pthread.h>

#include <atomic>

#include "runtime/api.h"
#include "runtime/subnormals.h"

namespace fewbits {
namespace {

std::atomic<TeamLauncher> team_launcher{nullptr};

struct Queue {
  std::atomic<i64> next;
  i64 count;
  void (*task)(const void*, i64);
  const void* data;
};

void drain(void* pointer) {
  Queue& queue = *static_cast<Queue*>(pointer);
  const FlushMode mode(FlushMode::kKeepSubnormals);
  for (i64 index; (index = queue.next.fetch_add(1, std::memory_order_relaxed)) < queue.count;) {
    queue.task(queue.data, index);
  }
}

}  // namespace

thread_local FlushMode::Bits callers_flush_mode;

void set_team_launcher(TeamLauncher launcher) {
  team_launcher = launcher;
  // A forked child has the team's bookkeeping but not its threads, and would wait for them forever.
  pthread_atfork(nullptr, nullptr, [] { team_launcher = nullptr; });
}

void run_tasks(i64 count, int threads, void (*task)(const void*, i64), const void* data) {
  Queue queue{{0}, count, task, data};
  const TeamLauncher launcher = team_launcher;
  if (launcher == nullptr || threads < 2 || count < 2) return drain(&queue);
  // Threads that start here inherit the mode, and go on to serve torch.
  const FlushMode mode(callers_flush_mode);
  // Always the whole team: GNU's runtime ends and restarts threads when the size changes.
  launcher(drain, &queue, unsigned(threads), 0);
}

}  // namespace fewbits
