// Each rank adds up the squares of its shard, and two all-reduces make those sums the full
// tensor's: one for the factors and the weights, and one for the updates. The host waits for no
// device.

#include "optim/matrix/drivers.h"

#include <shardine/detail/options.h>
#include <shardine/optim/rules/adafactor.h>

#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/util/accumulate.h>

namespace shardine::detail {
namespace {

/// The updates of this many elements exist at once.
constexpr int64_t kElementsAtOnce = int64_t{1} << 25;

double epsilon_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kDouble:
      return DBL_EPSILON;
    case at::kBFloat16:
      return 0x1p-7;
    case at::kHalf:
      return 0x1p-10;
    default:
      return FLT_EPSILON;
  }
}

/// Replaces each of the tensors by its sum over the shard group.
void add_up(const MatrixBatch& batch, std::vector<at::Tensor>& terms) {
  if (!batch.shards || batch.shards->size() == 1) {
    return;
  }
  std::vector<at::Tensor> flat(terms.size());
  std::ranges::transform(terms, flat.begin(),
                         [](const at::Tensor& term) { return term.flatten(); });
  const at::Tensor all = at::cat(flat);
  const at::Tensor sums = all.new_empty(all.sizes());
  batch.shards->all_reduce(batch.site, sums, all, 1).wait(batch.site);
  int64_t at = 0;
  for (at::Tensor& term : terms) {
    term = sums.narrow(0, std::exchange(at, at + term.numel()), term.numel()).view(term.sizes());
  }
}

/// One parameter's step.
class FactoredStep {
 public:
  explicit FactoredStep(const Update& update)
      : update_(update),
        entry_(*update.entry),
        options_(unflatten_options<decltype(options_), double>(update.settings->values)),
        shape_(full_shape_of(entry_)),
        weights_(entry_.master->defined() ? *entry_.master : *entry_.param),
        dtype_(at::toOpMathType(weights_.scalar_type())),
        direction_(entry_.grad->to(dtype_).mul(update.unscale * update.clip)) {
    if (update.clip_on_device != nullptr) {
      direction_.mul_(update.clip_on_device->to(direction_.device(), dtype_));
    }
  }

  /// Of the weights, and for a matrix of the gradient by row and by column.
  void add_squares(std::vector<at::Tensor>& terms) const {
    terms.push_back(squares_of(weights_));
    for (size_t slot = 0; slot < 2 && is_factored(); ++slot) {
      const at::Tensor& term =
          terms.emplace_back(entry_.state[slot]->new_zeros(entry_.state[slot]->sizes()));
      own_part(term, slot)
          .copy_(at::linalg_vector_norm(direction_, 2, reduced_dim(slot), true).square_());
    }
  }

  /// Takes the sums of those from `next`, advances the state, and returns the squares of the
  /// update.
  at::Tensor normalize(std::vector<at::Tensor>::iterator& next) {
    const double eps = options_.eps.first.value_or(epsilon_of(weights_.scalar_type()));
    const double rate = std::pow(update_.progress.step, options_.beta2_decay);
    size_ = root_mean_square(*next++).clamp_min_(options_.eps.second);
    at::Tensor variance;
    if (is_factored()) {
      for (size_t slot = 0; slot < 2; ++slot) {
        entry_.state[slot]->lerp_((next++)->div(shape_[reduced_dim(slot)]), rate);
      }
      const at::Tensor& rows = *entry_.state[0];
      variance = own_part(rows.div(rows.mean(-2, true).clamp_min_(eps)), 0)
                     .mul(own_part(*entry_.state[1], 1));
    } else {
      variance = entry_.state[2]->lerp_(direction_.square(), rate).clone();
    }
    return squares_of(direction_.mul_(variance.clamp_min_(eps * eps).rsqrt_()));
  }

  void finish(const at::Tensor& squares, RunUpdate run) {
    const double rate = std::min(options_.lr, 1 / std::sqrt(update_.progress.step));
    const at::Tensor excess = root_mean_square(squares).div_(options_.d).clamp_min_(1);
    update_weights(update_, direction_.mul_(size_.mul(rate).div_(excess)), 0, run);
  }

 private:
  [[nodiscard]] bool is_factored() const { return shape_.size() > 1; }
  /// The row factor has one column, and the column factor one row.
  [[nodiscard]] int64_t reduced_dim(size_t slot) const {
    return static_cast<int64_t>(shape_.size() - 1 - slot);
  }
  [[nodiscard]] at::Tensor own_part(const at::Tensor& factor, size_t slot) const {
    Box box = entry_.spec != nullptr ? entry_.spec->box() : Box::all_of(shape_.vec());
    box.offsets[reduced_dim(slot)] = 0;
    box.sizes[reduced_dim(slot)] = 1;
    return box.of(factor);
  }
  [[nodiscard]] at::Tensor squares_of(const at::Tensor& tensor) const {
    return at::linalg_vector_norm(tensor, 2, std::nullopt, false, dtype_).square_();
  }
  [[nodiscard]] at::Tensor root_mean_square(const at::Tensor& squares) const {
    return squares.div(c10::multiply_integers(shape_)).sqrt_();
  }

  const Update& update_;
  const Entry& entry_;
  optim::rules::Adafactor<double>::Options options_;
  at::IntArrayRef shape_;
  at::Tensor weights_;
  at::ScalarType dtype_;
  at::Tensor direction_;  ///< the gradient, and then the update
  at::Tensor size_;       ///< of the weights
};

}  // namespace

void step_adafactor(const MatrixBatch& batch, RunUpdate run) {
  for (auto next = batch.updates.begin(); next != batch.updates.end();) {
    std::vector<FactoredStep> steps;
    std::vector<at::Tensor> terms;
    const int64_t shards = batch.shards ? batch.shards->size() : 1;
    for (int64_t elements = 0; next != batch.updates.end() && elements < kElementsAtOnce; ++next) {
      elements += c10::multiply_integers(full_shape_of(*(*next)->entry)) / shards;
      steps.emplace_back(**next).add_squares(terms);
    }
    add_up(batch, terms);
    std::vector<at::Tensor> squares;
    squares.reserve(steps.size());
    auto sums = terms.begin();
    for (FactoredStep& step : steps) {
      squares.push_back(step.normalize(sums));
    }
    add_up(batch, squares);
    for (size_t index = 0; index < steps.size(); ++index) {
      steps[index].finish(squares[index], run);
    }
  }
}

}  // namespace shardine::detail
