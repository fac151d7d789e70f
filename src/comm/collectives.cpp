#include "comm/collectives.h"

#include "comm/send_backend.h"
#include "comm/sum.h"
#include "device/activity.h"
#include "device/memory.h"

namespace shardine::detail {
namespace {

// Below this, one more stage costs more than sending everything to every member.
constexpr size_t kSmallestToSplit = 64 << 10;

}  // namespace

bool Work::run(const Site& site, Unfinished::Stage& stage) {
  if (!stage) {
    return false;
  }
  const ActivityScope waiting(Activity::kWait);
  communicator_->await(site, std::exchange(stage, {}));
  return true;
}

bool Work::relay(const Site& site) { return run(site, left_.relay); }

void Work::wait(const Site& site) {
  run(site, left_.relay);
  run(site, left_.finish);
}

at::Tensor Collectives::row(const at::Tensor& rows, int index) const {
  return row_of(rows, index, size_);
}

Work Collectives::post(const Site& site, int64_t sent, c10::function_ref<Unfinished()> start) {
  Unfinished left;
  communicator_.await(site, [&](Clock::time_point /*deadline*/) { left = start(); });
  add_to(Count::kBytesSent, sent);
  add_to(Count::kBytesReceived, sent);
  return {communicator_, std::move(left)};
}

Work Collectives::all_gather(const Site& site, const at::Tensor& rows) {
  if (size_ == 1 || rows.numel() == 0) {
    return {};
  }
  return post(site, static_cast<int64_t>(rows.nbytes()) / size_ * (size_ - 1),
              [&] { return backend_->all_gather(rows, own_row(rows)); });
}

Work Collectives::all_to_all(const Site& site, const at::Tensor& received, const at::Tensor& sent) {
  own_row(received).copy_(own_row(sent));
  if (size_ == 1 || sent.numel() == 0) {
    return {};
  }
  return post(site, static_cast<int64_t>(sent.nbytes()) / size_ * (size_ - 1),
              [&] { return backend_->all_to_all(received, sent); });
}

Work Collectives::broadcast(const Site& site, const at::Tensor& tensor, int from) {
  if (size_ == 1 || tensor.numel() == 0) {
    return {};
  }
  return post(site, static_cast<int64_t>(tensor.nbytes()),
              [&] { return backend_->broadcast(tensor, from); });
}

Work Collectives::reduce_scatter(const Site& site, const at::Tensor& sum, const at::Tensor& rows,
                                 double scale) {
  if (sum.numel() == 0) {
    return {};
  }
  return post(site, static_cast<int64_t>(sum.nbytes()) * (size_ - 1), [&] {
    if (form_ == Form::kOrdered) {
      return sum_own_row(sum, rows, scale);
    }
    return backend_->reduce_scatter(sum, scale == 1 ? rows : rows.mul(scale));
  });
}

Work Collectives::all_reduce(const Site& site, const at::Tensor& sum, const at::Tensor& term,
                             double scale) {
  if (sum.numel() == 0) {
    return {};
  }
  return post(site, static_cast<int64_t>(sum.nbytes()) * 2 * (size_ - 1) / size_, [&] {
    if (form_ == Form::kOrdered) {
      const bool is_large = size_ > 2 && sum.nbytes() >= kSmallestToSplit && sum.numel() >= size_;
      return is_large ? sum_in_pieces(sum, term, scale) : sum_all(sum, term, scale);
    }
    if (!sum.is_same(term)) {
      sum.copy_(term);
    }
    return backend_->all_reduce(scale == 1 ? sum : sum.mul_(scale));
  });
}

// The first term to arrive is received in the sum's own memory, so two ranks need no other.
Unfinished Collectives::sum_messages(SendBackend& messages, const at::Tensor& sum,
                                     const std::vector<at::Tensor>& sent, double scale) const {
  const at::Tensor spare = new_flat(sum.numel() * (size_ - 2), sum.scalar_type(), at::kCPU);
  std::vector<at::Tensor> terms{sum};
  for (int64_t begin = 0; begin < spare.numel(); begin += sum.numel()) {
    terms.push_back(part_of(spare, {.begin = begin, .size = sum.numel()}));
  }
  terms.insert(terms.begin() + index_, sent[index_]);
  return {.finish = [=, arrival = messages.exchange(terms, sent)](Clock::time_point deadline) {
    arrival.complete(deadline);
    const ActivityScope reducing(Activity::kReduce);
    sum_in_tree(terms, sum.scalar_type(), scale, {.rows = sum});
  }};
}

Unfinished Collectives::then_add(Unfinished arrival, const at::Tensor& sum, const at::Tensor& rows,
                                 double scale) const {
  if (!sum.is_cpu()) {
    sum_rows_in_tree(rows.view({size_, -1}), scale, sum);
    return {};
  }
  return {.finish = [=, size = size_, arrival = std::move(arrival)](Clock::time_point deadline) {
    arrival.complete(deadline);
    const ActivityScope reducing(Activity::kReduce);
    sum_in_tree(rows.view({size, -1}).unbind(), sum.scalar_type(), scale, {.rows = sum});
  }};
}

Unfinished Collectives::sum_own_row(const at::Tensor& sum, const at::Tensor& rows, double scale) {
  if (auto* messages = dynamic_cast<SendBackend*>(backend_.get())) {
    return sum_messages(*messages, sum, messages->rows_of(rows), scale);
  }
  const at::Tensor received = new_flat(rows.numel(), rows.scalar_type(), rows.device());
  return then_add(backend_->all_to_all(received, rows), sum, received, scale);
}

Unfinished Collectives::sum_all(const at::Tensor& sum, const at::Tensor& term, double scale) {
  if (auto* messages = dynamic_cast<SendBackend*>(backend_.get())) {
    return sum_messages(*messages, sum, std::vector(size_, term), scale);
  }
  const at::Tensor terms = new_flat(term.numel() * size_, term.scalar_type(), term.device());
  return then_add(backend_->all_gather(terms, term), sum, terms, scale);
}

// Each member sums one piece, and the pieces are all-gathered. All sum the few elements left over.
Unfinished Collectives::sum_in_pieces(const at::Tensor& sum, const at::Tensor& term, double scale) {
  const Range tail{.begin = sum.numel() / size_ * size_, .size = sum.numel() % size_};
  const at::Tensor pieces = part_of(sum, {.begin = 0, .size = tail.begin});
  const Unfinished piece =
      sum_own_row(own_row(pieces), part_of(term, {.begin = 0, .size = tail.begin}), scale);
  const Unfinished rest =
      tail.size > 0 ? sum_all(part_of(sum, tail), part_of(term, tail), scale) : Unfinished();
  const auto gathering = std::make_shared<Unfinished>();
  return {.relay =
              [=, self = shared_from_this()](Clock::time_point deadline) {
                piece.complete(deadline);
                rest.complete(deadline);
                *gathering = self->backend_->all_gather(pieces, self->own_row(pieces));
              },
          .finish = [gathering](Clock::time_point deadline) { gathering->complete(deadline); }};
}

}  // namespace shardine::detail
