#pragma once

#include "engine/pass/early_steps.h"
#include "engine/pass/pass.h"
#include "engine/pass/reduction_order.h"

#include <functional>
#include <map>
#include <set>

namespace shardine::detail {

/// A backward, with the recomputations inside it. It reduces the gradients of all the engine's
/// parameters.
class BackwardPass final : public Pass {
 public:
  /// `origin` is the thread of its forward, if that is known.
  BackwardPass(PassContext& context, std::thread::id origin);
  ~BackwardPass() override;

  /// Collective: the opening agreement.
  void begin();
  /// Collective: reduces all that is left. Returns the parameters that may now have a gradient to
  /// deliver.
  ParameterList finish();

  [[nodiscard]] const EarlySteps& early_steps() const { return early_; }

  /// No other call is reached after the model's first, so only `note_end_of` would tell that this
  /// one is done before the root's last gradients are made.
  [[nodiscard]] bool awaits_end_of(const Call& call) const;
  /// Autograd has run all nodes of the call.
  void note_end_of(const std::shared_ptr<Call>& call);

  [[nodiscard]] bool is_abandoned() const override { return is_over_ && is_over_(); }

  /// A recomputation begins.
  std::shared_ptr<Call> enter(const std::shared_ptr<Unit>& unit, Refresh refresh) override;
  void note_gradient(Parameter& parameter) override;
  void fail(std::string_view cause) noexcept override;

 protected:
  [[nodiscard]] bool relies_on(uint64_t pass) const override { return pass != 0; }
  void after_opening(const Units& tree, const ParameterList& parameters,
                     const ParameterList& added) override;
  void before_reaching(const Call& call) override;
  void after_reaching() override { early_.deliver_summed(); }

 private:
  struct Report;

  /// Prepares these for gradients, which this pass will reduce.
  void take_part(const ParameterList& parameters);
  void take_part_if_foreign(const ParameterList& parameters);
  void acquire_kept_units();
  /// Releases those whose forwards all began at this time or later, so that their memory is freed.
  void release_kept_since(uint64_t time);
  /// Releases and reduces the call that has ended, once its gradients have arrived too.
  void finish_ended_call();
  /// The call that a recomputation of this unit borrows from, if any.
  std::shared_ptr<Call> lender_for(const Unit& unit);
  void offer(Parameter& parameter);
  /// See `ReductionOrder::take_complete`.
  void offer_complete(uint64_t time);
  /// Closes the pass, and reduces the gradients that have come after their turn on any rank.
  void close_with_latecomers();
  void reduce_latecomers(const std::vector<Report>& reports);
  /// Throws if a rank has gradient sync off for a parameter that another would reduce.
  void refuse_different_sync(const std::vector<Report>& reports, const std::set<uint64_t>& late);

  std::function<bool()> is_over_;
  ParameterList living_;  ///< all that it may reach
  /// By id: those of models that another thread trains. That thread may be clearing or stepping
  /// them, so they are left alone unless this backward reaches them.
  std::map<uint64_t, std::shared_ptr<Parameter>> foreign_;
  bool has_accumulated_ = false;  ///< earlier backwards have left unreduced gradients
  std::vector<std::shared_ptr<void>> hooks_;
  ReductionOrder order_;
  EarlySteps early_{context().communicator, context().route};
  Calls kept_;  ///< acquired from the start, in the order of `kept_since`
  std::shared_ptr<Call> ended_;
};

}  // namespace shardine::detail
