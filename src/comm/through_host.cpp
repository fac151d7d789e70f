#include "comm/through_host.h"

#include "comm/communicator.h"
#include "device/memory.h"

namespace shardine::detail {
namespace {

class ThroughHost final : public Backend {
 public:
  ThroughHost(Communicator& communicator, std::shared_ptr<Backend> on_host, int index, int size)
      : communicator_(communicator), on_host_(std::move(on_host)), index_(index), size_(size) {}

  [[nodiscard]] std::string name() const override { return "the host"; }

  Unfinished all_gather(const at::Tensor& rows, const at::Tensor& own) override {
    const at::Tensor result = host_like(rows);
    return copy_back(on_host_->all_gather(result, own_row(result).copy_(own)), result, rows);
  }

  Unfinished all_to_all(const at::Tensor& received_rows, const at::Tensor& sent_rows) override {
    const at::Tensor sent = sent_rows.cpu();
    const at::Tensor result = host_like(sent);
    own_row(result).copy_(own_row(sent));
    return copy_back(on_host_->all_to_all(result, sent), result, received_rows);
  }

  Unfinished broadcast(const at::Tensor& tensor, int from) override {
    const at::Tensor result = tensor.cpu();
    return copy_back(on_host_->broadcast(result, from), result, tensor);
  }

  Unfinished reduce_scatter(const at::Tensor& own, const at::Tensor& rows) override {
    const at::Tensor result = host_like(own);
    return copy_back(on_host_->reduce_scatter(result, rows.cpu()), result, own);
  }

  Unfinished all_reduce(const at::Tensor& tensor) override {
    const at::Tensor result = tensor.cpu();
    return copy_back(on_host_->all_reduce(result), result, tensor);
  }

 private:
  static at::Tensor host_like(const at::Tensor& flat) {
    return new_flat(flat.numel(), flat.scalar_type(), at::kCPU);
  }

  [[nodiscard]] at::Tensor own_row(const at::Tensor& rows) const {
    return row_of(rows, index_, size_);
  }

  Unfinished copy_back(const Unfinished& left, const at::Tensor& result,
                       const at::Tensor& on_device) {
    left.complete(Clock::now() + communicator_.timeout());
    on_device.copy_(result);
    return {};
  }

  Communicator& communicator_;
  std::shared_ptr<Backend> on_host_;
  int index_;
  int size_;
};

}  // namespace

std::unique_ptr<Backend> through_host(Communicator& communicator, std::shared_ptr<Backend> on_host,
                                      int index, int size) {
  return std::make_unique<ThroughHost>(communicator, std::move(on_host), index, size);
}

}  // namespace shardine::detail
