#pragma once

// Note [The unsharded parameter]
// It is the leaf that forward and backward compute with. Graphs keep it and its views, so its
// storage object never changes, and only the memory behind it comes and goes. While it is sharded
// that storage is locked, and reading it throws an error that names the remedy.
//
// It shares its version counter with the shard, so a step between forward and backward raises as it
// does in plain autograd.

#include "engine/parameter/lockable_storage.h"
#include "engine/parameter/storage.h"

#include <memory>
#include <string>

namespace shardine::detail {

/// Whether an unsharded parameter needs its memory. Each state asks for more than the one before.
enum class Residency : uint8_t {
  kSharded,          ///< locked, and its store may free the memory
  kKeptForBackward,  ///< locked, but the memory stays, so that the backward needs no all-gather
  kKeptReadable,     ///< readable, for a graph whose nodes will not announce themselves
  kAcquired,         ///< readable, for a call that is running or the user's `unshard`
};

/// The unsharded tensor of a parameter, and its residency.
class UnshardedParameter {
 public:
  /// Takes over `tensor`, whose values are dropped. `title` names the parameter in errors.
  UnshardedParameter(at::Tensor tensor, const ParameterStorage& storage, Binding& binding,
                     const std::string& title);

  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  [[nodiscard]] const c10::Storage& storage() const { return lockable_->get(); }
  /// Starts anew in the storage's layout. Graphs of the old one find it locked.
  void follow_layout();
  void follow_title();
  /// Brings `requires_grad` and the version counter in line with the handle.
  void follow_handle();

  /// Turns `weight.data = ...` into an edit in place.
  void absorb_assignment();
  /// The same, and then the store's memory has every edit.
  void absorb_edits();
  /// Whether there was such an assignment, or a write that autograd saw, since `expect_no_edit`.
  [[nodiscard]] bool shows_an_edit() const;
  void expect_no_edit();

  [[nodiscard]] Residency residency() const {
    return acquisitions_ > 0 ? Residency::kAcquired : after_release_;
  }
  [[nodiscard]] int acquisitions() const { return acquisitions_; }
  /// These two nest. The store must have its memory at the first.
  void acquire();
  void release();
  /// Between these two, one acquisition serves no running call. With no other it is idle, so that a
  /// call that uses it meanwhile acquires it too, and has it in its backward.
  void pause();
  void resume();
  /// From its last release on, an acquired parameter has at least this residency.
  void keep(Residency residency) { after_release_ = std::max(after_release_, residency); }
  [[nodiscard]] bool is_kept() const { return after_release_ != Residency::kSharded; }
  /// Undoes a `keep` of this residency or a lower one.
  void stop_keeping(Residency residency);

  /// Between these two it has, and the module shows, values that are in no store.
  void borrow(const at::Tensor& values);
  void give_back();

  /// These two nest too. Between them the module shows this tensor, which stays locked unless it is
  /// also acquired.
  void show();
  void hide();

 private:
  [[nodiscard]] std::string locked_error() const;
  void restore_tensor();
  void lock();

  at::Tensor tensor_;
  const ParameterStorage& storage_;
  Binding& binding_;
  const std::string& title_;
  std::unique_ptr<LockableStorage> lockable_;
  bool requires_grad_;
  int64_t expected_version_ = 0;
  int shows_ = 0;
  int acquisitions_ = 0;
  int users_ = 0;  ///< the acquisitions that are not paused, and a `borrow`
  Residency after_release_ = Residency::kSharded;
};

}  // namespace shardine::detail
