#include "frontend/exported/schema.h"

#include <map>

namespace shardine::detail {
namespace {

template <typename T>
T decoded(const std::map<int64_t, T>& table, const Json& code, const char* what) {
  const auto found = table.find(code.get<int64_t>());
  return found != table.end() ? found->second
                              : throw Fault("it has the unknown ", what, " ", code.get<int64_t>());
}

c10::Layout layout_in(const Json& code) {
  return decoded<c10::Layout>({{1, c10::kSparse},
                               {2, c10::kSparseCsr},
                               {3, c10::kSparseCsc},
                               {4, c10::kSparseBsr},
                               {5, c10::kSparseBsc},
                               {7, c10::kStrided}},
                              code, "layout");
}

c10::MemoryFormat format_in(const Json& code) {
  using enum c10::MemoryFormat;
  return decoded<c10::MemoryFormat>(
      {{1, Contiguous}, {2, ChannelsLast}, {3, ChannelsLast3d}, {4, Preserve}}, code,
      "memory format");
}

double float_in(const Json& value) {
  static const std::map<std::string, double> kNamed{
      {"Infinity", INFINITY}, {"-Infinity", -INFINITY}, {"NaN", NAN}};
  const auto named = value.is_string() ? kNamed.find(value) : kNamed.end();
  return named != kNamed.end() ? named->second : value.get<double>();
}

int64_t static_size(const Json& size) { return count_at(size, "as_int"); }

}  // namespace

Choice::Choice(const Json& json)
    : kind(json.is_object() && json.size() == 1 ? json.begin().key()
                                                : throw Fault("its graph is damaged")),
      value(json.front()) {}

c10::ScalarType dtype_in(const Json& code) {
  using enum c10::ScalarType;
  static const std::map<int64_t, c10::ScalarType> kDtypes{{1, Byte},
                                                          {2, Char},
                                                          {3, Short},
                                                          {4, Int},
                                                          {5, Long},
                                                          {6, Half},
                                                          {7, Float},
                                                          {8, Double},
                                                          {9, ComplexHalf},
                                                          {10, ComplexFloat},
                                                          {11, ComplexDouble},
                                                          {12, Bool},
                                                          {13, BFloat16},
                                                          {28, UInt16},
                                                          {29, Float8_e4m3fn},
                                                          {30, Float8_e5m2},
                                                          {31, Float8_e4m3fnuz},
                                                          {32, Float8_e5m2fnuz},
                                                          {33, Float8_e8m0fnu},
                                                          {34, UInt32},
                                                          {35, UInt64}};
  return decoded(kDtypes, code, "dtype");
}

c10::Device device_in(const Json& json) {
  const Json& index = json.at("index");
  return {string_at(json, "type") + (index.is_null() ? "" : c10::str(":", index.get<int64_t>()))};
}

c10::IValue constant_in(const std::string& kind, const Json& value) {
  using Read = c10::IValue (*)(const Json&);
  static const std::map<std::string, Read> kReaders{
      {"as_none", [](const Json&) { return c10::IValue(); }},
      {"as_int", [](const Json& x) { return c10::IValue(x.get<int64_t>()); }},
      {"as_float", [](const Json& x) { return c10::IValue(float_in(x)); }},
      {"as_bool", [](const Json& x) { return c10::IValue(x.get<bool>()); }},
      {"as_string", [](const Json& x) { return c10::IValue(x.get<std::string>()); }},
      {"as_scalar_type", [](const Json& x) { return c10::IValue(dtype_in(x)); }},
      {"as_layout", [](const Json& x) { return c10::IValue(layout_in(x)); }},
      {"as_memory_format", [](const Json& x) { return c10::IValue(format_in(x)); }},
      {"as_device", [](const Json& x) { return c10::IValue(device_in(x)); }},
      {"as_complex", [](const Json& x) {
         return c10::IValue(c10::complex<double>(float_in(x.at("real")), float_in(x.at("imag"))));
       }}};
  const auto found = kReaders.find(kind);
  if (found == kReaders.end()) {
    throw Fault("it has an argument of the kind ", in_quotes(kind), ", which is not supported");
  }
  return found->second(value);
}

StoredView view_in(const Json& meta) {
  if (layout_in(meta.at("layout")) != c10::kStrided) {
    throw Fault("it is sparse. Make it dense");
  }
  StoredView view{.dtype = dtype_in(meta.at("dtype")),
                  .offset = static_size(meta.at("storage_offset"))};
  std::ranges::transform(array_at(meta, "sizes"), std::back_inserter(view.sizes), static_size);
  std::ranges::transform(array_at(meta, "strides"), std::back_inserter(view.strides), static_size);
  return view;
}

}  // namespace shardine::detail
