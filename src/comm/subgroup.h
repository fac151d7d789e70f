#pragma once

#include <memory>
#include <utility>
#include <vector>

namespace shardine::detail {

/// Some ranks of a `Group`, in an order of their own: a row or a column of a table of ranks, which
/// all copies share.
class Subgroup {
 public:
  /// Of the table's entries, `size` that are `stride` apart, from `first` on.
  struct Slice {
    int first;
    int stride;
    int size;
  };
  Subgroup(std::shared_ptr<const std::vector<int>> table, Slice slice, int index)
      : table_(std::move(table)), slice_(slice), index_(index) {}

  [[nodiscard]] int size() const { return slice_.size; }
  /// The index of the rank whose subgroup this is.
  [[nodiscard]] int index() const { return index_; }
  /// The rank, in the group, of the member at `index`.
  [[nodiscard]] int operator[](int index) const {
    return (*table_)[slice_.first + (index * slice_.stride)];
  }

  [[nodiscard]] std::vector<int> ranks() const {
    std::vector<int> ranks(size());
    for (int index = 0; index < size(); ++index) {
      ranks[index] = (*this)[index];
    }
    return ranks;
  }

  /// The ranks, without the one whose subgroup this is.
  [[nodiscard]] std::vector<int> peers() const {
    std::vector<int> peers = ranks();
    peers.erase(peers.begin() + index_);
    return peers;
  }

 private:
  std::shared_ptr<const std::vector<int>> table_;
  Slice slice_;
  int index_;
};

}  // namespace shardine::detail
