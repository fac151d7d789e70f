#pragma once

#include "comm/backend.h"

#include <memory>
#include <vector>

namespace shardine::detail {

/// Collectives on host memory as one message to each member. On Gloo that is three to four times as
/// fast as its own all-gather and reduce-scatter. It cannot sum, so it serves `ordered` alone.
class SendBackend final : public Backend {
 public:
  /// `ranks` are the members, as ranks of the communicator. Without a `transport`, its own is used.
  SendBackend(Communicator& communicator, std::vector<int> ranks,
              std::unique_ptr<Transport> transport = nullptr);

  [[nodiscard]] std::string name() const override { return std::string(transport_.name()); }
  Unfinished all_gather(const at::Tensor& rows, const at::Tensor& own) override;
  Unfinished all_to_all(const at::Tensor& received_rows, const at::Tensor& sent_rows) override;
  Unfinished broadcast(const at::Tensor& tensor, int from) override;
  Unfinished reduce_scatter(const at::Tensor& own, const at::Tensor& rows) override;
  Unfinished all_reduce(const at::Tensor& tensor) override;
  void abort() override;

  /// Each member's part, as bytes.
  [[nodiscard]] std::vector<at::Tensor> rows_of(const at::Tensor& rows) const;
  /// One message to and from each other member. Both lists are by member.
  Unfinished exchange(at::TensorList received, at::TensorList sent);

 private:
  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] at::Tensor row(const at::Tensor& rows, int member) const;
  Unfinished::Stage post(Transfer transfer);
  /// Each row enters a host once, at one of its ranks, which passes it on to the others.
  Unfinished all_gather_by_host(const at::Tensor& rows, const at::Tensor& own);

  std::vector<int> ranks_;
  int index_;
  /// The members of each host, if there are several hosts with the same number of them, above one.
  std::vector<std::vector<int>> hosts_;
  std::unique_ptr<Transport> own_transport_;
  Transport& transport_;
};

}  // namespace shardine::detail
