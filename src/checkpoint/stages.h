#pragma once

#include "checkpoint/store/files.h"
#include "comm/communicator.h"

#include <shardine/group.h>

namespace shardine::detail {

/// A collective operation on files, as stages that each succeed on all ranks or throw on all.
class Stages {
 public:
  /// `outcome` is the sentence that ends each error, such as "Nothing was loaded."
  Stages(Group group, const char* operation, const Path& path, std::string outcome);
  /// Those of a load, which may follow an optimizer step that failed on some ranks.
  static Stages of_load(Group group, const Path& path);

  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] int rank() const { return group_.rank(); }
  [[nodiscard]] int size() const { return group_.size(); }
  [[nodiscard]] const Site& site() const { return site_; }
  void set_outcome(std::string outcome) { outcome_ = std::move(outcome); }

  /// Runs `work`, and waits for all ranks. Unlike a rank that fails in `Communicator::prepare`, one
  /// that fails here waits too, so nobody is still writing when it cleans up.
  void run(c10::function_ref<void()> work) const;

  /// The same, and returns each rank's result. See base/serialize.h for its possible types.
  template <typename Work, typename T = std::invoke_result_t<Work>>
  std::vector<T> share(const Work& work) const {
    return deserialize_each<T>(share_bytes([&] { return serialize(work()); }));
  }

  /// Runs `work` on rank 0 alone, and returns its result on all ranks.
  template <typename Work, typename T = std::invoke_result_t<Work>>
  T run_on_first(const Work& work) const {
    return deserialize<T>(share_bytes([&] { return rank() == 0 ? serialize(work()) : ""; })[0]);
  }

  /// Returns each rank's message on rank 0, and nothing on the others.
  template <typename T>
  [[nodiscard]] std::vector<T> gather(const T& message) const {
    return deserialize_each<T>(gather_bytes(serialize(message)));
  }

  /// The path on this rank of `made`, a folder that rank 0 has just made in or beside `target`.
  [[nodiscard]] Path share_folder(const Path& target, const Path& made) const;

  /// Throws, with the first line that differs, unless all ranks pass the same text.
  void require_same(const std::string& lines) const;

 private:
  std::vector<std::string> share_bytes(c10::function_ref<std::string()> work) const;
  [[nodiscard]] std::vector<std::string> gather_bytes(std::string own) const;

  Group group_;
  Site site_;
  std::string outcome_;
};

}  // namespace shardine::detail
