#pragma once

// Note [Streams]
// The program computes on its current stream. All-gathers, reductions and copies to or from the
// host each have a stream beside it. Memory that two streams use is always allocated on the
// program's: the other stream waits for the program's before it starts, and the program's waits for
// the other before the memory is freed. So the allocator needs no `record_stream`, and what it
// holds does not depend on timing.
//
// On the CPU all of this does nothing.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

namespace shardine::detail {

/// The device with its index: that of the current one, if it has none. Throws if it is not there.
at::Device resolve_device(at::Device device);

/// The last accelerator that was resolved, or the CPU.
at::Device accelerator_in_use();

/// The line of Shardine that asks for a wait.
struct Caller {
  const char* file;
  int line;

  static constexpr Caller here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

/// Who asked for the wait that this thread is in; null outside one. A backend that checks for races
/// can name a wait by it, or leave it out.
const Caller* current_wait();

enum class Role : uint8_t { kGather, kReduce, kCopy, kCompute };

/// A point in a stream's work. Null on the CPU.
using Mark = std::shared_ptr<c10::Event>;

class Streams {
 public:
  /// Makes one of the streams the current one.
  class Scope {
   public:
    Scope(Streams& streams, Role role);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Streams& streams_;
    std::optional<c10::Stream> outer_;
    c10::OptionalStreamGuard guard_;
  };

  /// From now on these are streams of `device`, if it is an accelerator. Throws for a second one.
  void use(at::Device device);

  /// The end of what has been queued so far.
  [[nodiscard]] Mark mark(Role role) const;
  /// Work that is queued on `waiter` from now on starts after `mark`.
  void wait(Role waiter, const Mark& mark, const Caller& caller = Caller::here()) const;
  /// Blocks this thread.
  static void wait_on_host(const Mark& mark, const Caller& caller = Caller::here());

 private:
  [[nodiscard]] c10::Stream stream(Role role) const;

  std::vector<c10::Stream> own_;        ///< by role; empty on the CPU
  std::optional<c10::Stream> compute_;  ///< set while a scope hides it
};

/// Work on other streams, with the memory that it uses.
class InFlight {
 public:
  explicit InFlight(const Streams& streams) : streams_(streams) {}

  /// Returns its number.
  uint64_t add(Mark end, std::vector<at::Tensor> memory);
  /// Makes the program's stream wait for that work and all before it, and lets go of their memory.
  void finish(uint64_t number);
  void finish_all_but(uint64_t latest) { finish(added_ - std::min(latest, added_)); }

 private:
  const Streams& streams_;
  std::deque<std::pair<Mark, std::vector<at::Tensor>>> works_;
  uint64_t added_ = 0;
};

}  // namespace shardine::detail
