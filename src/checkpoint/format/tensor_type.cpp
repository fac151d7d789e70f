#include "checkpoint/format/tensor_type.h"

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <array>

namespace shardine::detail {
namespace {

struct DtypeName {
  c10::ScalarType dtype;
  std::string_view name;
};

constexpr auto kDtypeNames = std::to_array<DtypeName>({
    {c10::kFloat, "F32"},
    {c10::kBFloat16, "BF16"},
    {c10::kHalf, "F16"},
    {c10::kDouble, "F64"},
    {c10::kLong, "I64"},
    {c10::kInt, "I32"},
    {c10::kShort, "I16"},
    {c10::kChar, "I8"},
    {c10::kUInt64, "U64"},
    {c10::kUInt32, "U32"},
    {c10::kUInt16, "U16"},
    {c10::kByte, "U8"},
    {c10::kBool, "BOOL"},
    {c10::kComplexFloat, "C64"},
    {c10::kComplexDouble, "C128"},
    {c10::kFloat8_e4m3fn, "F8_E4M3"},
    {c10::kFloat8_e4m3fnuz, "F8_E4M3FNUZ"},
    {c10::kFloat8_e5m2, "F8_E5M2"},
    {c10::kFloat8_e5m2fnuz, "F8_E5M2FNUZ"},
    {c10::kFloat8_e8m0fnu, "F8_E8M0"},
});

}  // namespace

std::optional<std::string_view> file_name_of(c10::ScalarType dtype) {
  const auto* found = std::ranges::find(kDtypeNames, dtype, &DtypeName::dtype);
  return found != kDtypeNames.end() ? std::optional(found->name) : std::nullopt;
}

std::optional<c10::ScalarType> dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(kDtypeNames, name, &DtypeName::name);
  return found != kDtypeNames.end() ? std::optional(found->dtype) : std::nullopt;
}

TensorType TensorType::from(const Json& json) {
  const std::string& name = string_at(json, "dtype");
  const std::optional<c10::ScalarType> dtype = dtype_named(name);
  if (!dtype) {
    throw Fault("the dtype ", in_quotes(name), " is not supported");
  }
  if (array_at(json, "shape").size() > kMostDimensions) {
    throw Fault("its shape has more dimensions than the limit of ", kMostDimensions);
  }
  TensorType type{.dtype = *dtype, .shape = counts_at(json, "shape")};
  // Without the zeros, since strides are counted so.
  auto bytes = static_cast<int64_t>(c10::elementSize(type.dtype));
  for (const int64_t size : type.shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      throw Fault("the shape ", c10::IntArrayRef(type.shape), " is too large");
    }
  }
  return type;
}

Json TensorType::json() const {
  return {{"dtype", file_name_of(dtype).value_or("")}, {"shape", shape}};
}

std::string TensorType::text() const {
  return c10::str(file_name_of(dtype).value_or(c10::toString(dtype)), c10::IntArrayRef(shape));
}

int64_t TensorType::row_bytes() const {
  auto bytes = static_cast<int64_t>(c10::elementSize(dtype));
  for (size_t dimension = 1; dimension < shape.size(); ++dimension) {
    bytes *= shape[dimension];
  }
  return bytes;
}

TensorType TensorType::in_file() const {
  TensorType type = *this;
  if (dtype == c10::kComplexDouble) {
    type.dtype = c10::kDouble;
    type.shape.push_back(2);
  }
  return type;
}

}  // namespace shardine::detail
