#pragma once

#include <shardine/detail/cast_arguments.h>

#include <ATen/core/Tensor.h>

#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace shardine::detail {

struct Call;
struct Unit;

std::shared_ptr<Call> enter_unit(const std::shared_ptr<Unit>& unit);
void leave_unit(const std::shared_ptr<Call>& call, const std::vector<at::Tensor*>& outputs);
void leave_unit(const std::shared_ptr<Call>& call, c10::IValue& output);
/// Call it while the exception is being handled.
void leave_unit_by_error(const std::shared_ptr<Call>& call) noexcept;

/// Runs `forward` as a call of `unit`. Without a unit, the model is not sharded and it just runs.
template <typename Forward, typename... Arguments>
auto call_unit(const std::shared_ptr<Unit>& unit, const Forward& forward,
               Arguments&&... arguments) {
  using Result = std::decay_t<decltype(forward(std::forward<Arguments>(arguments)...))>;
  static_assert(!std::is_void_v<Result>, "A unit must return the tensors that it computes.");
  if (!unit) {
    return Result(forward(std::forward<Arguments>(arguments)...));
  }
  const std::shared_ptr<Call> call = enter_unit(unit);
  try {
    Result result = [&]() -> Result {
      if (!casts_inputs(*unit)) {
        return forward(std::forward<Arguments>(arguments)...);
      }
      InputCasts casts(*unit);
      Result output = forward(CastArgument<Arguments>(casts, arguments).get()...);
      casts.write_back();
      return output;
    }();
    if constexpr (std::is_same_v<Result, c10::IValue>) {
      leave_unit(call, result);
    } else {
      std::vector<at::Tensor*> outputs;
      find_tensors(result, outputs);
      leave_unit(call, outputs);
    }
    return result;
  } catch (...) {
    leave_unit_by_error(call);
    throw;
  }
}

}  // namespace shardine::detail
