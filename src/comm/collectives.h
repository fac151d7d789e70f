#pragma once

// Note [Native and ordered]
// Under `native` a sum is the backend's own reduce-scatter or all-reduce, in whatever order that
// adds. Under `ordered` the terms travel by an all-to-all, and each rank adds its part as a fixed
// tree, so that every backend gives the same bits.

#include "comm/backend.h"
#include "comm/communicator.h"

#include <memory>

namespace shardine::detail {

class SendBackend;

/// A collective that has been posted.
class Work {
 public:
  Work() = default;
  Work(Communicator& communicator, Unfinished left)
      : communicator_(&communicator), left_(std::move(left)) {}

  /// Posts its second stage, and returns whether it had one left. Messages match by order, so all
  /// members must do this, or wait, at the same place among their other collectives.
  bool relay(const Site& site);
  /// Returns once the current stream may use the output.
  void wait(const Site& site);

 private:
  bool run(const Site& site, Unfinished::Stage& stage);

  Communicator* communicator_ = nullptr;
  Unfinished left_;
};

/// The collectives of one subgroup, for one type of device. Tensors are 1-D, and a tensor of "rows"
/// has one part for each member. On an accelerator they are queued on the current stream.
///
/// Only the thread or pass that has the group's turn may call, and all members must post the same
/// collectives in the same order. If a call or a wait throws, the group is broken.
class Collectives : public std::enable_shared_from_this<Collectives> {
 public:
  enum class Form : uint8_t { kNative, kOrdered };

  /// A subgroup of one needs no backend.
  Collectives(Communicator& communicator, int index, int size, Form form,
              std::shared_ptr<Backend> backend)
      : communicator_(communicator),
        index_(index),
        size_(size),
        form_(form),
        backend_(std::move(backend)) {}

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] Form form() const { return form_; }
  [[nodiscard]] Backend* backend() const { return backend_.get(); }
  [[nodiscard]] at::Tensor own_row(const at::Tensor& rows) const { return row(rows, index_); }

  /// In place: this rank has filled its own row.
  Work all_gather(const Site& site, const at::Tensor& rows);
  /// Each member gets its row of every member's `sent`.
  Work all_to_all(const Site& site, const at::Tensor& received, const at::Tensor& sent);
  /// Each term is scaled before it is added. The input is only read.
  Work reduce_scatter(const Site& site, const at::Tensor& sum, const at::Tensor& rows,
                      double scale);
  /// Likewise. Under `native`, `sum` may be `term`.
  Work all_reduce(const Site& site, const at::Tensor& sum, const at::Tensor& term, double scale);
  /// From the member with that index.
  Work broadcast(const Site& site, const at::Tensor& tensor, int from = 0);

 private:
  [[nodiscard]] at::Tensor row(const at::Tensor& rows, int index) const;
  /// `sent` is about what this rank sends, in bytes.
  Work post(const Site& site, int64_t sent, c10::function_ref<Unfinished()> start);

  // The ordered form.
  Unfinished sum_own_row(const at::Tensor& sum, const at::Tensor& rows, double scale);
  Unfinished sum_all(const at::Tensor& sum, const at::Tensor& term, double scale);
  Unfinished sum_in_pieces(const at::Tensor& sum, const at::Tensor& term, double scale);
  /// `sent` has this rank's term for each member.
  Unfinished sum_messages(SendBackend& messages, const at::Tensor& sum,
                          const std::vector<at::Tensor>& sent, double scale) const;
  /// Adds the rows once they have arrived.
  [[nodiscard]] Unfinished then_add(Unfinished arrival, const at::Tensor& sum,
                                    const at::Tensor& rows, double scale) const;

  Communicator& communicator_;
  int index_;
  int size_;
  Form form_;
  std::shared_ptr<Backend> backend_;
};

}  // namespace shardine::detail
