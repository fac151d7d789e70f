// Monitors and their hub, with all ranks in one process.

#include "comm/hub.h"
#include "comm/lobby.h"
#include "comm/monitor.h"

#include <gtest/gtest.h>

#include <sys/socket.h>

#include <future>

namespace shardine::detail {
namespace {

using Reason = Unreachable::Reason;
constexpr std::chrono::minutes kLong{2};

class Monitors : public testing::Test {
 protected:
  void open_hub(int ranks) {
    reserve_descriptors(3 * ranks);
    std::vector<Descriptor> listeners;
    listeners.push_back(listen_on_this_host(name_, SOCK_STREAM));
    auto hub = std::make_unique<Hub>(ranks, "secret", std::move(listeners));
    Descriptor socket = hub->take_socket();
    ranks_.push_back(std::make_unique<Monitor>(0, "secret", std::move(socket), std::move(hub)));
  }
  [[nodiscard]] Descriptor call() const { return call_on_this_host(name_, SOCK_STREAM); }
  void join(int rank) {
    ranks_.push_back(std::make_unique<Monitor>(rank, "secret", call(), nullptr));
  }
  void connect_all(int ranks) {
    open_hub(ranks);
    for (int rank = 1; rank < ranks; ++rank) {
      join(rank);
    }
  }
  static void await_loss(Monitor& monitor) {
    std::promise<void> lost;
    const auto watch = monitor.on_loss([&] { lost.set_value(); });
    ASSERT_EQ(lost.get_future().wait_for(kLong), std::future_status::ready);
  }

  std::string name_ = random_name();
  std::vector<std::unique_ptr<Monitor>> ranks_;
};

TEST_F(Monitors, TheHubAdmitsOnlyWhoBringsItsToken) {
  open_hub(2);
  for (const auto& message :
       {message_about(Subject::kGreeting, Greeting{.token = "public", .rank = 1}),
        message_about(Subject::kGreeting, Greeting{.token = "secret", .rank = 2}),
        message_about(Subject::kGreeting), std::make_shared<const std::string>(1000, 'x')}) {
    MessageSocket caller(call());
    caller.send(message);
    pollfd interest = caller.interest();
    ASSERT_EQ(::poll(&interest, 1, 60'000), 1);
    EXPECT_TRUE(caller.exchange().empty());
    EXPECT_TRUE(caller.is_closed());
  }
  join(1);
  const auto deadline = Clock::now() + kLong;
  auto other = std::async([&] { return ranks_[1]->share("second", deadline); });
  EXPECT_EQ(ranks_[0]->share("first", deadline), (std::vector<std::string>{"first", "second"}));
  EXPECT_EQ(other.get().size(), 2);
  EXPECT_FALSE(call()) << "it still listens";
}

TEST_F(Monitors, ARankThatJoinsDuringARollCallAnswersIt) {
  open_hub(2);
  ranks_[0]->note_progress();
  Monitor& first = *ranks_[0];
  const Monitor::Wait wait(first, Site{"test", "a test"}, kLong);
  auto loss = std::async(std::launch::async, [&] { return first.blame({1, Reason::kLate}); });
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  join(1);
  const Straggler culprit = loss.get().culprit;
  EXPECT_EQ(culprit.rank, 1);
  EXPECT_FALSE(culprit.is_silent);
}

TEST_F(Monitors, AThousandRanksAllLearnWhichIsLate) {
  constexpr int kRanks = 1024;
  constexpr int kLate = 777;
  connect_all(kRanks);
  std::list<Monitor::Wait> waits;
  for (int rank = 0; rank < kRanks; ++rank) {
    if (rank != kLate) {
      ranks_[rank]->note_progress();
      waits.emplace_back(*ranks_[rank], Site{"test", "a test"}, kLong);
    }
  }
  ranks_[kLate]->set_whereabouts("its data loader");
  ranks_[5]->blame({6, Reason::kLate});
  for (const auto& rank : ranks_) {
    await_loss(*rank);
    const Straggler culprit = rank->blame({Unreachable::kUnknown, Reason::kDisconnected}).culprit;
    ASSERT_EQ(culprit.rank, kLate);
    ASSERT_EQ(culprit.whereabouts, "its data loader");
  }
}

TEST_F(Monitors, ARankThatHasLeftIsMissedOnlyBeyondItsLastCall) {
  connect_all(3);
  for (const auto& rank : ranks_) {
    rank->note_progress();
  }
  ranks_[1]->note_progress();
  const Site site{"test", "a test"};
  const Monitor::Wait in_last_call(*ranks_[0], site, kLong);
  const Monitor::Wait in_next_call(*ranks_[1], site, kLong);
  ranks_[2].reset();
  await_loss(*ranks_[1]);
  EXPECT_EQ(ranks_[1]->blame({0, Reason::kDisconnected}).culprit.rank, 2);
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  EXPECT_FALSE(ranks_[0]->is_lost());
}

}  // namespace
}  // namespace shardine::detail
