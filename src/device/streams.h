#pragma once

// Note [Streams]
// The program computes on its current stream. All-gathers, reductions, and uploads with checks,
// each have a stream beside it. Memory that two streams use is always allocated on the program's:
// the other stream waits for the program's before it starts, and the program's waits for the other
// before the memory is freed. So the allocator needs no `record_stream`, and what it holds does not
// depend on timing.
//
// A program may run units on several streams. So whatever one unit's call leaves for another's
// remembers its stream, and is shared or taken over if the current one differs.
//
// On the CPU all of this does nothing.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <array>
#include <cstdint>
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

/// A stream that was current at some time. Unset on the CPU.
using ProgramStream = std::optional<c10::Stream>;
ProgramStream stream_of(at::Device device);

/// The current stream is about to use memory of the stream `owner`, which must not reuse it early.
/// Undefined tensors, and those on other devices, are passed over.
void share_memory_of(const ProgramStream& owner, at::TensorList memory);
/// The same, and the current stream waits for `last`, which has used it so far, and replaces it.
void take_over(ProgramStream& last, at::TensorList memory, const Caller& caller = Caller::here());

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

  /// Shardine's own, by role. Empty on the CPU.
  [[nodiscard]] const std::vector<c10::Stream>& own() const { return own_; }
  [[nodiscard]] ProgramStream of_program() const;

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

  void add(Mark end, std::vector<at::Tensor> memory);
  /// Makes the program's stream wait for all that work, and lets go of its memory.
  void finish(const Caller& caller = Caller::here());

 private:
  struct Entry {
    Mark end;
    ProgramStream owner;
    std::vector<at::Tensor> memory;
  };

  const Streams& streams_;
  std::vector<Entry> entries_;
};

}  // namespace shardine::detail
