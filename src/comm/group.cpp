#include <shardine/group.h>

#include "comm/communicator.h"
#include "comm/connect.h"
#include "comm/exchanges.h"
#include "comm/sum.h"
#include "comm/thread_guard.h"
#include "device/memory.h"

#include <algorithm>

namespace shardine {

Group::Group() {
  // One per thread, so that threads that each train a model of their own share nothing.
  thread_local const Group solo = [] {
    Group made = detail::new_solo_group();
    made.communicator_->is_default = true;
    return made;
  }();
  communicator_ = solo.communicator_;
}

Group::Group(std::shared_ptr<detail::Communicator> communicator)
    : communicator_(std::move(communicator)) {}

int Group::rank() const { return communicator_->rank(); }

int Group::size() const { return communicator_->size(); }

int Group::local_rank() const { return communicator_->local_rank; }

std::string_view Group::transport() const { return communicator_->transport().name(); }

std::chrono::milliseconds Group::timeout() const { return communicator_->timeout(); }

void Group::set_timeout(std::chrono::milliseconds timeout) const {
  communicator_->set_timeout(timeout);
}

void Group::barrier() const {
  communicator_->agree({"barrier", "a barrier", {}, detail::Site::Kind::kIndependent});
}

Group Group::split(int color, int key) const {
  using namespace detail;  // NOLINT(*-using-namespace)
  const Site site{"split", "a split of the group", {}, Site::Kind::kIndependent};
  const auto choices = communicator_->agree(site, std::pair(color, key));
  std::vector<int> members;
  for (int other = 0; other < size(); ++other) {
    if (choices[other].first == color) {
      members.push_back(other);
    }
  }
  std::ranges::stable_sort(members, {}, [&](int other) { return choices[other].second; });
  const Membership membership{
      .rank = static_cast<int>(std::ranges::find(members, rank()) - members.begin()),
      .size = static_cast<int>(members.size()),
      .timeout = timeout(),
      .local_rank = local_rank()};
  if (members.size() > 1 && !communicator_->connect_some) {
    throw Error(error_text("split", "only a group from launch() can be split."));
  }
  // The count of agreements is the one number that all ranks share and that never repeats.
  Group some = members.size() == 1
                   ? new_solo_group(timeout())
                   : communicator_->connect_some(
                         c10::str("split ", communicator_->agreements(), " ", color), membership);
  some.communicator_->local_rank = local_rank();
  for (const int member : members) {
    some.communicator_->job_ranks.push_back(communicator_->job_rank(member));
  }
  return some;
}

at::Tensor Group::sum(const at::Tensor& tensor) const {
  using namespace detail;  // NOLINT(*-using-namespace)
  const Site site{"sum",
                  "a sum of " + describe(tensor.sizes(), tensor.scalar_type()),
                  {},
                  Site::Kind::kIndependent};
  at::Tensor own;
  communicator_->prepare(site, [&] {
    if (!can_sum(tensor.scalar_type())) {
      throw std::invalid_argument(error_text("sum", "cannot sum ", tensor.scalar_type(),
                                             ". Pass a floating, complex, int or long tensor."));
    }
    own = host_copy(tensor);
  });
  const at::Tensor inputs = gather_small(*communicator_, site, own);
  std::vector<at::Tensor> bytes = inputs.unbind(0);
  std::ranges::transform(bytes, bytes.begin(), bytes_of);
  sum_in_tree(bytes, own.scalar_type(), 1, {.rows = own});
  return own.to(tensor.device());
}

at::Tensor Group::broadcast(const at::Tensor& tensor, int from) const {
  using namespace detail;  // NOLINT(*-using-namespace)
  const Site site{"broadcast",
                  c10::str("a broadcast of ", describe(tensor.sizes(), tensor.scalar_type()),
                           " from rank ", from),
                  {},
                  Site::Kind::kIndependent};
  const ThreadGuard::Turn turn(communicator_->threads(), site);
  at::Tensor result;
  communicator_->prepare(site, [&] {
    if (from < 0 || from >= size()) {
      throw std::invalid_argument(
          error_text("broadcast", "there is no rank ", from, " in a group of ", size(), "."));
    }
    result = host_copy(tensor);
  });
  communicator_->agree(site);
  broadcast_in_place(*communicator_, site, result, from);
  return result.to(tensor.device());
}

}  // namespace shardine
