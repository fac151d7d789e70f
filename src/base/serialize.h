#pragma once

// Typed values as bytes, for messages between the ranks of one job, which run one build. Nothing
// that is stored uses this form.
//
// A value is a number, an enum, a string, an optional, a pair, a vector or a map of values, or a
// struct that lists its members:
//
//   struct Report {
//     bool has_edits = false;
//     std::vector<uint64_t> ids = {};
//     static auto fields(auto& self) { return std::tie(self.has_edits, self.ids); }
//   };

#include <shardine/error.h>

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace shardine::detail {
namespace serialization {

template <typename T>
concept Number = std::is_arithmetic_v<T> || std::is_enum_v<T>;
template <typename T>
concept Struct = requires(T value) { T::fields(value); };
template <typename T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
template <typename T>
concept Pair = requires { typename T::first_type; };
template <typename T>
concept Map = requires { typename T::mapped_type; };
/// Its elements are copied in one piece.
template <typename T>
concept Dense = Number<typename T::value_type> && requires(T value) { value.data(); };

template <typename T>
void write(std::string& bytes, const T& value) {
  if constexpr (Number<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
  } else if constexpr (Struct<T>) {
    std::apply([&](const auto&... field) { (write(bytes, field), ...); }, T::fields(value));
  } else if constexpr (Pair<T>) {
    write(bytes, value.first);
    write(bytes, value.second);
  } else if constexpr (Optional<T>) {
    write(bytes, value.has_value());
    if (value) {
      write(bytes, *value);
    }
  } else if constexpr (Dense<T>) {
    write<uint64_t>(bytes, value.size());
    bytes.append(reinterpret_cast<const char*>(value.data()),
                 value.size() * sizeof(typename T::value_type));
  } else {
    write<uint64_t>(bytes, value.size());
    for (const typename T::value_type& element : value) {
      write(bytes, element);
    }
  }
}

inline std::string_view take(std::string_view& bytes, uint64_t count, size_t size_of_each) {
  if (count > bytes.size() / size_of_each) {
    throw Error(
        "[shardine.group] another rank's message is shorter than its type. Run the same build of "
        "Shardine on every rank.");
  }
  const std::string_view taken = bytes.substr(0, count * size_of_each);
  bytes.remove_prefix(taken.size());
  return taken;
}

template <typename T>
T read(std::string_view& bytes) {
  T value{};
  if constexpr (Number<T>) {
    std::memcpy(&value, take(bytes, 1, sizeof(T)).data(), sizeof(T));
  } else if constexpr (Struct<T>) {
    std::apply([&]<typename... Field>(Field&... field) { ((field = read<Field>(bytes)), ...); },
               T::fields(value));
  } else if constexpr (Pair<T>) {
    value.first = read<typename T::first_type>(bytes);
    value.second = read<typename T::second_type>(bytes);
  } else if constexpr (Optional<T>) {
    if (read<bool>(bytes)) {
      value = read<typename T::value_type>(bytes);
    }
  } else if constexpr (Dense<T>) {
    const auto count = read<uint64_t>(bytes);
    const std::string_view elements = take(bytes, count, sizeof(typename T::value_type));
    value.resize(count);
    elements.copy(reinterpret_cast<char*>(value.data()), elements.size());
  } else {
    for (auto left = read<uint64_t>(bytes); left > 0; --left) {
      if constexpr (Map<T>) {
        value.insert(read<std::pair<typename T::key_type, typename T::mapped_type>>(bytes));
      } else {
        value.push_back(read<typename T::value_type>(bytes));
      }
    }
  }
  return value;
}

}  // namespace serialization

template <typename T>
std::string serialize(const T& value) {
  std::string bytes;
  serialization::write(bytes, value);
  return bytes;
}

template <typename T>
T deserialize(std::string_view bytes) {
  return serialization::read<T>(bytes);
}

template <typename T>
std::vector<T> deserialize_each(const std::vector<std::string>& messages) {
  std::vector<T> values;
  values.reserve(messages.size());
  for (const std::string& bytes : messages) {
    values.push_back(deserialize<T>(bytes));
  }
  return values;
}

}  // namespace shardine::detail
