#pragma once

// Note [Rules]
// A rule is one optimizer's arithmetic for one element: a class template over `S`, the type of its
// hyperparameters. It has
//
//   kTraits                  its name, the names of its state as torch.optim has them, and what
//                            that state holds
//   Options                  an aggregate with an `lr`, whose `each` lists the hyperparameters with
//                            their bounds; a `check` may refuse combinations of them
//   initial(options)         how the state starts; a tensor that gets no value is not kept
//   Rule(options, progress)  the coefficients of one parameter's step, worked out on the host
//   update(param, grad, state)   a template over `V`, the type of the elements; it is
//                            constexpr, which lets an accelerator's kernel call it
//
// `S` is double, or a value that carries autograd's graph. `V` is a SIMD vector, one number, or a
// list of tensors. Both mix with plain numbers in + - * /, and have sqrt; `S` has pow, and `V` has
// abs, maximum, minimum and by_sign. The gradient arrives unscaled, clipped, and negated for
// `maximize`.
//
// A *matrix rule* needs all of a tensor at once. Its `update` is the element-wise part, which a
// driver in src/optim/matrix/ runs between its own steps.
//
// Kernels are compiled into the library, so a rule works only as a row of the table in `rules.h`.

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>

namespace c10 {
enum class ScalarType : int8_t;  // its header is not for every compiler that builds a kernel
}  // namespace c10

namespace shardine::optim::rules {

using std::pow;
using std::sqrt;

constexpr double value_of(double number) { return number; }

inline constexpr size_t kMostState = 3;
inline constexpr size_t kMostScalars = 2;

/// What a rule does with a sparse gradient.
enum class Sparse : uint8_t {
  kRefused,
  kTouchedRows,  ///< a zero gradient changes nothing, so only the given elements are updated
  kDense,
};

/// What a state tensor holds, which decides how small it may be stored.
enum class Content : uint8_t {
  kOther,    ///< bf16 will do, but 8 bits will not
  kMean,     ///< a decaying average that has signs; 8 bits will do
  kSquares,  ///< the same, but never negative
  kWeights,  ///< it needs all the precision that the parameter has
  // Adafactor's, which are small already. The first two are replicated.
  kRowFactor,
  kColumnFactor,
  kUnfactored,  ///< for a parameter of fewer than two dimensions
};

struct Traits {
  const char* name;
  /// Tensors of the parameter's shape, unless they are factors. Unused slots are null.
  std::array<const char*, kMostState> state;
  std::array<Content, kMostState> contents = {};
  /// Numbers that a parameter carries from step to step, beside its count of steps.
  std::array<const char*, kMostScalars> scalars = {};
  bool counts_steps = true;
  bool is_matrix_rule = false;
};

/// How many slots of `Traits::state` a rule uses.
template <typename Rule>
inline constexpr size_t kStateCount = [] {
  size_t count = 0;
  for (const char* name : Rule::kTraits.state) {
    count += name != nullptr ? 1 : 0;
  }
  return count;
}();

struct Initial {
  /// What each state tensor is filled with; none if the options do without it.
  std::array<std::optional<double>, kMostState> state;
  std::array<double, kMostScalars> scalars = {};
  Sparse sparse = Sparse::kRefused;
};

/// Where one parameter stands. A rule's constructor advances `scalars`.
template <typename S>
struct ProgressOf {
  double step = 0;  ///< 1 in the first
  std::array<S, kMostScalars> scalars = {};
  bool has_new_state = false;

  bool operator==(const ProgressOf&) const = default;
};

/// For a rule whose `scalars` need no derivative, or that has none.
using Progress = ProgressOf<double>;

template <typename V>
using State = std::array<V, kMostState>;

/// The values that a hyperparameter may take. `label` is what torch's error calls it.
struct Bound {
  const char* label = nullptr;
  double low = 0;
  double high = std::numeric_limits<double>::infinity();
  bool excludes_high = false;
  /// For an enumeration: Python's name for each value, and then null.
  const char* const* choices = nullptr;
};

inline constexpr Bound kLearningRate{.label = "learning rate"};
inline constexpr Bound kEpsilon{.label = "epsilon value"};
inline constexpr Bound kBeta{.label = "beta parameter", .high = 1, .excludes_high = true};
inline constexpr Bound kNotNegative{};
inline constexpr Bound kFraction{.high = 1};
inline constexpr Bound kAny{.low = -std::numeric_limits<double>::infinity()};

/// Weight decay, as a penalty in the gradient or, decoupled, as a shrinking of the parameter.
template <typename S>
class Decay {
 public:
  explicit Decay(const S& weight_decay) : factor_(weight_decay), is_on_(!is_zero(weight_decay)) {}
  Decay(const S& weight_decay, const S& lr, bool decoupled)
      : factor_(decoupled ? 1 - (lr * weight_decay) : weight_decay),
        is_on_(!is_zero(weight_decay)),
        decoupled_(decoupled) {}

  template <typename V>
  constexpr void apply(V& param, V& grad) const {
    if (is_on_ && decoupled_) {
      param = param * factor_;
    } else if (is_on_) {
      grad = grad + (factor_ * param);
    }
  }

 private:
  /// A zero that is being differentiated still needs its term.
  static bool is_zero(const S& value) {
    if constexpr (requires { value.is_constant(); }) {
      return value.is_constant() && value_of(value) == 0;
    } else {
      return value == 0;
    }
  }

  S factor_;
  bool is_on_;
  bool decoupled_ = false;
};

/// An exponential moving average: average ← β · average + (1 − β) · value.
template <typename S>
class Average {
 public:
  explicit Average(const S& beta) : beta_(beta), rest_(1 - beta), is_slow_(value_of(beta) > 0.5) {}

  template <typename V>
  constexpr void add(V& average, const V& value) const {
    // From the nearer end, as torch's lerp does, so that the smaller term is not rounded away.
    average =
        is_slow_ ? average + (rest_ * (value - average)) : value - (beta_ * (value - average));
  }
  template <typename V>
  constexpr void add_square(V& average, const V& value) const {
    average = (beta_ * average) + (rest_ * value * value);
  }

 private:
  S beta_;
  S rest_;
  bool is_slow_;
};

}  // namespace shardine::optim::rules

/// The options that every optimizer has, after its own. They are members and not a base class,
/// since designated initializers cannot name the members of a base.
///
///   maximize             ascend instead of descending
///   max_grad_norm        scale this group's gradients, in the step only, as if the norm of all the
///                        optimizer's gradients had been clipped to this
///   master_weights       keep fp32 weights and state for bf16 and fp16 parameters
///   state_dtype          keep the state as `kFloat`, `kBFloat16`, or `kChar` for blocks of 8 bits
///   stochastic_rounding  round bf16 weights and state at random, so that small updates add up
///   step_in_backward     the backward that reduces a gradient also steps, and keeps no gradient
///   foreach              use ATen's foreach operations (true), or a loop over tensors (false)
///   differentiable       let autograd record the step
#define SHARDINE_STEP_OPTIONS                                \
  bool maximize = false;                                     \
  std::optional<double> max_grad_norm = std::nullopt;        \
  bool master_weights = false;                               \
  std::optional<c10::ScalarType> state_dtype = std::nullopt; \
  bool stochastic_rounding = false;                          \
  bool step_in_backward = false;                             \
  std::optional<bool> foreach = std::nullopt;                \
  bool differentiable = false
