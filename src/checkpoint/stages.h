#pragma once

#include "checkpoint/files.h"
#include "comm/communicator.h"

#include <shardine/group.h>

namespace shardine::detail {

/// A collective operation on files, as stages that each succeed on all ranks or throw on all.
class Stages {
 public:
  /// `outcome` is the sentence that ends each error, such as "Nothing was loaded."
  Stages(Group group, const char* operation, const Path& path, std::string outcome);

  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] int rank() const { return group_.rank(); }
  [[nodiscard]] int size() const { return group_.size(); }
  [[nodiscard]] const Site& site() const { return site_; }
  void set_outcome(std::string outcome) { outcome_ = std::move(outcome); }

  /// Runs `work`, waits for all ranks, and returns the text that each one's work gave. Unlike a
  /// rank that fails in `Communicator::prepare`, one that fails here waits too, so nobody is still
  /// writing when it cleans up.
  std::vector<std::string> share(c10::function_ref<std::string()> work) const;
  void run(c10::function_ref<void()> work) const;
  /// Rank 0's work, and its text.
  std::string run_on_first(c10::function_ref<std::string()> work) const;

  /// The path on this rank of `made`, a folder that rank 0 has just made in or beside `target`.
  [[nodiscard]] Path share_folder(const Path& target, const Path& made) const;

  /// Throws, with the first line that differs, unless all ranks pass the same text.
  void require_same(const std::string& lines) const;
  /// On rank 0 each rank's bytes, which no other rank has to hold.
  [[nodiscard]] std::vector<std::string> gather(std::string own) const;

 private:
  Group group_;
  Site site_;
  std::string outcome_;
};

}  // namespace shardine::detail
