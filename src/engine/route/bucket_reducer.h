#pragma once

// Note [Reducing in buckets]
// All ranks expect the same gradients in the same order, and the gradients of one unit are reduced
// together, when the `Schedule` says. A rank sends zeros for those that it lacks. Which gradients
// any rank had is known only at the closing agreement, and the sums of the others are dropped then.

#include "device/streams.h"
#include "engine/route/bucket_sum.h"
#include "engine/route/reducer.h"

#include <deque>
#include <vector>

namespace shardine::detail {

class BucketReducer final : public Reducer {
 public:
  /// What a rank tells the others of its reductions. Units are numbered in the expected order.
  struct Announcement {
    uint64_t settings = 0;  ///< see `digest_of_settings`
    uint64_t offered = 0;   ///< how many units
    /// Those with a gradient here that has not been sent.
    std::vector<uint64_t> held = {};

    static auto fields(auto& self) { return std::tie(self.settings, self.offered, self.held); }
  };

  BucketReducer(Communicator& communicator, Streams& streams)
      : communicator_(communicator), streams_(streams), inputs_(streams), outputs_(streams) {}
  ~BucketReducer() override;

  /// Of the options that decide which collectives reduce these.
  static uint64_t digest_of_settings(const ParameterList& parameters);

  /// The gradients that will be offered next, in this order.
  void expect(ParameterList order);
  void offer(Reduction reduction) override;
  [[nodiscard]] bool has_summed(size_t offer) const override;
  void finish(const Site& site, c10::function_ref<void()> agree) override;
  void abandon() override;
  /// Makes the program's stream wait for the reductions of earlier backwards.
  void settle();

  // For the schedule.
  [[nodiscard]] bool is_offered(size_t unit) const { return unit < offered_units_; }
  [[nodiscard]] bool holds(size_t unit) const;
  /// Whether a unit was offered since the last announcement.
  [[nodiscard]] bool has_news() const { return announced_units_ < offered_units_; }
  Announcement announce();
  /// Starts the reduction of a unit, with what has been offered of it. If it throws, it has posted
  /// nothing of this unit, or the group is broken.
  void post(const Site& site, size_t unit);
  /// For each expected parameter, whether this rank has had a gradient.
  [[nodiscard]] const std::vector<bool>& used() const { return used_; }
  void note_used_elsewhere(const std::vector<bool>& used);
  /// This rank has failed. It sends zeros from now on, and keeps no sums.
  void give_up();

 private:
  /// For the current stream, which need not be the one that offered it.
  at::Tensor take_gradient(size_t index);
  /// Notes what the end of the backward must do for a parameter that is about to get a sum.
  void note_target(size_t index, bool is_new, bool accumulates);
  [[nodiscard]] SumTarget target_of(size_t index, bool has_gradient);
  /// `first` is the index of the first parameter of its unit.
  void choose_targets(BucketSum& sum, size_t first, const std::vector<bool>& has_gradient);
  /// On a single rank, an accelerator's gradient needs no reduction and no other stream.
  void keep_own(size_t index);
  /// Advances the sums of earlier units by one stage.
  void advance_earlier(const Site& site);
  /// Queues its stages, or the first if the others run in the background.
  void start(const Site& site, size_t unit, BucketSum sum);
  void forget();

  Communicator& communicator_;
  Streams& streams_;

  // By expected parameter.
  ParameterList expected_;
  std::vector<at::Tensor> gradients_;
  std::vector<ProgramStream> offered_on_;
  std::vector<bool> used_;
  std::vector<bool> has_new_target_;
  size_t offered_ = 0;

  std::vector<Range> units_;  ///< of `expected_`
  size_t offered_units_ = 0;
  size_t announced_units_ = 0;
  size_t first_held_ = 0;  ///< no earlier unit is
  uint64_t settings_ = 0;
  bool has_given_up_ = false;

  /// Those that run in the background, each with its unit.
  std::deque<std::pair<size_t, BucketSum>> sums_;
  bool has_advanced_ = false;  ///< them, for a `post` that has thrown and will be repeated
  /// A parameter that was reduced must be ready when the backward returns.
  bool must_settle_ = false;
  InFlight inputs_;
  InFlight outputs_;
  Mark downloaded_;
};

}  // namespace shardine::detail
